// The launch of a product that runs inside a call, before or after its exchange.
#pragma once

#include <optional>

#include "host/call.h"
#include "host/runtime.h"

namespace car {

class ProductLaunch {
 public:
  // Throws std::invalid_argument if there is a product, and the GPU has no kernels for one.
  ProductLaunch(const Product& product, Dtype dtype, const Limits& limits, bool follows_exchange);

  explicit operator bool() const { return bool(kernel_); }
  const std::optional<Kernel>& kernel() const { return kernel_; }
  void run(void* stream) const;

 private:
  Product product_;
  std::optional<Kernel> kernel_;
  ProductParams params_{};
  runtime::Grid grid_{};
};

}  // namespace car
