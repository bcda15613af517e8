// A call's epilogue: what becomes of the sum. shared/epilogue_options.h declares its attributes.
#pragma once

#include "binding/buffers.h"
#include "host/call.h"

namespace car::binding {

class Epilogue {
 public:
  Epilogue(AttributeReader& read, Roles& roles, int64_t columns);

  void check(bool sharded) const;
  // After the source and the collective.
  void bind(const Buffers& buffers, Call& call) const;

 private:
  void check_quantiser() const;
  void bind_quantiser(const Buffers& buffers, Call& call) const;

  int64_t columns_;
  CommonOptions options_;
  FullOptions full_options_;
  Role bias_, pre_weight_, residual_, weight_, eps_, scale_;
  Role out_sum_, out_norm_, out_residual_, out_quant_, out_scales_, scratch_;
};

}  // namespace car::binding
