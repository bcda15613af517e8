// The launch of a product that runs inside a call, before or after its exchange.
#pragma once

#include "host/call.h"
#include "host/runtime.h"

namespace car {

const std::vector<ProductKernel>& product_kernels();

class ProductLaunch {
 public:
  // Throws std::invalid_argument if there is a product, and the GPU has no kernels for one.
  ProductLaunch(const Product& product, Dtype dtype, const Limits& limits, bool follows_exchange);

  explicit operator bool() const { return kernel_ != nullptr; }
  void run(void* stream) const;

 private:
  Product product_;
  const ProductKernel* kernel_ = nullptr;
  ProductParams params_{};
  runtime::Grid grid_{};
};

}  // namespace car
