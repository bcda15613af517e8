// The launch of a matmul that runs inside a call, before or after its exchange.
#pragma once

#include <optional>

#include "host/call.h"
#include "host/runtime.h"

namespace car {

class MatmulLaunch {
 public:
  // Throws std::invalid_argument if there is a matmul, and the GPU has no kernels for one.
  MatmulLaunch(const Matmul& matmul, Dtype dtype, const Limits& limits, bool follows_exchange);

  explicit operator bool() const { return bool(kernel_); }
  const std::optional<Kernel>& kernel() const { return kernel_; }
  void run(void* stream) const;

 private:
  Matmul matmul_;
  std::optional<Kernel> kernel_;
  MatmulParams params_{};
  runtime::Grid grid_{};
};

}  // namespace car
