// What stands in for ffi/host/runtime_cublas.cc.
#include <bit>

#include "host/runtime.h"

namespace car::runtime {

void multiply(const Product& p, void*) {
  auto read = [&](const char* matrix, int64_t at) -> float {
    const uint16_t bits = reinterpret_cast<const uint16_t*>(matrix)[at];
    if (p.dtype == Dtype::kFloat16) return std::bit_cast<_Float16>(bits);
    return std::bit_cast<float>(uint32_t(bits) << 16);
  };
  for (int64_t at = 0; at < int64_t(p.rows) * p.columns; ++at) {
    const int64_t row = at / p.columns, column = at % p.columns;
    float sum = 0;
    for (int64_t k = 0; k < p.depth; ++k) {
      sum += read(p.left, p.left_transposed ? k * p.rows + row : row * p.depth + k) *
             read(p.right, p.right_transposed ? column * p.depth + k : k * p.columns + column);
    }
    const uint32_t bits = std::bit_cast<uint32_t>(sum);
    if (p.out_dtype == Dtype::kFloat32) reinterpret_cast<float*>(p.out)[at] = sum;
    if (p.out_dtype == Dtype::kFloat16) reinterpret_cast<_Float16*>(p.out)[at] = sum;
    if (p.out_dtype == Dtype::kBfloat16) {
      reinterpret_cast<uint16_t*>(p.out)[at] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    }
  }
}

}  // namespace car::runtime
