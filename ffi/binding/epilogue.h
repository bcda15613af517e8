// A call's epilogue: what becomes of the sum.
#pragma once

#include <cfloat>

#include "binding/buffers.h"
#include "host/call.h"

namespace car::binding {

// The attributes that are neither a size nor a role.
struct Options {
  Spec spec;  // those that are constant in a kernel
  float eps, weight_offset, min_scale = 0, max_abs = FLT_MAX;

  // Those that a call of several arrays has too.
  explicit Options(AttributeReader& read);
  void bind(Call& call) const;
};

class Epilogue {
 public:
  Epilogue(AttributeReader& read, Roles& roles, int64_t columns);

  void check(const Exchange& exchange, Halves halves) const;
  const Options& options() const { return options_; }
  // After its options, the source and the collective.
  void bind(const Buffers& buffers, Call& call) const;

 private:
  const Spec& spec() const { return options_.spec; }
  void check_quantiser() const;
  void check_backward(const Exchange& exchange) const;
  void bind_backward(const Buffers& buffers, Call& call) const;
  void bind_quantiser(const Buffers& buffers, Call& call, int64_t rows) const;
  bool has_rare_norm() const;

  int64_t columns_;
  Options options_;
  Role bias_, pre_weight_, residual_, weight_, norm_bias_, eps_, scale_;
  Role out_sum_, out_norm_, out_residual_, out_quant_, out_scales_, scratch_;
  Role input_, out_weight_, out_bias_;  // of a backward call
};

}  // namespace car::binding
