// The matmuls that a call may run itself. `a` times `w` is the result `x`, which the call then
// sums. Its norm times each `next_weighti` is the result `producti`. Of a matmul that is left to
// XLA, the call may instead be given the weight to `prefetch`.
#pragma once

#include "binding/buffers.h"
#include "host/call.h"

namespace car::binding {

class Matmuls {
 public:
  Matmuls(AttributeReader& read, Roles& roles);

  void check(const Role& x, const Exchange& exchange) const;
  // After the source and the epilogue.
  void bind(const Buffers& buffers, Call& call) const;

 private:
  struct Next {
    Role weight, out;
  };

  Role a_, w_, prefetch_;
  std::vector<Next> next_;
  bool w_transposed_, next_transposed_;
};

}  // namespace car::binding
