// A call's source: the message's size, and the operands that make one rank's part of the sum.
#pragma once

#include "binding/buffers.h"
#include "host/call.h"

namespace car::binding {

class Source {
 public:
  Source(AttributeReader& read, Roles& roles);

  // The message is `shares` times as large as x: W times in an all-gather, and otherwise once.
  void check(int shares) const;
  void bind(const Buffers& buffers, Call& call, int shares) const;

  int64_t columns() const { return columns_; }
  const Role& x() const { return x_; }

 private:
  void bind_experts(const Buffers& buffers, Call& call) const;

  SourceKind kind_;
  int64_t elements_, columns_;
  Role x_, weights_, count_, indices_, shared_, bias_, ids_;
};

}  // namespace car::binding
