// The products on either side of a call.
#include "device/product.cuh"
#include "instances/instances.cuh"

namespace car {
namespace {

template <class T, int kRows, int kDepth, int kColumns, int kWarps, bool kTransposed>
void add(std::vector<ProductKernel>& table) {
  table.push_back({product_kernel<T, kRows, kDepth, kColumns, kWarps, kTransposed>,
                   kDtypeOf<T>,
                   {kRows, kDepth, kColumns, kWarps, kTransposed}});
}

// Those that host/product.cc chooses from.
template <class T, int kRows>
void add_shapes(std::vector<ProductKernel>& table) {
  add<T, kRows, 32, 64, 8, false>(table);
  add<T, kRows, 32, 128, 4, false>(table);
  add<T, kRows, 64, 64, 4, false>(table);
  add<T, kRows, 64, 64, 4, true>(table);
  add<T, kRows, 32, 128, 4, true>(table);
}

}  // namespace

void add_product_kernels(std::vector<ProductKernel>& table) {
  add_shapes<Bf16, kRowsAtOnce>(table);
  add_shapes<Bf16, kMaxProductRows>(table);
  add_shapes<F16, kRowsAtOnce>(table);
  add_shapes<F16, kMaxProductRows>(table);
}

}  // namespace car
