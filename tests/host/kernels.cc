// A short kernel table in place of ffi/instances/: each exchange once, in bfloat16, and the kernels
// for several arrays.
#include "device/exchange/fp8_wire.cuh"
#include "device/exchange/one_shot.cuh"
#include "device/exchange/one_shot_pull.cuh"
#include "device/exchange/sharded.cuh"
#include "device/exchange/two_shot.cuh"
#include "instances/instances.cuh"
#include "instances/leaves.cu"
#include "shared/product_params.h"

namespace car {

template <template <class> class Exchange>
static void add(KernelTable& table) {
  Instances<Exchange, 2, kFull, Rows::kMany>::template add<Bf16>(table);
}

void add_local_kernels(KernelTable&) {}
void add_start_kernels(KernelTable&) {}
void add_finish_kernels(KernelTable&) {}
void add_product_kernels(std::vector<ProductKernel>&) {}
void add_pull_kernels(KernelTable& table) { add<OneShotPull>(table); }
void add_switch_two_shot_kernels(KernelTable& table) { add<SwitchTwoShot>(table); }
void add_fp8_wire_kernels(KernelTable& table) { add<Fp8Wire>(table); }
void add_sharded_kernels(KernelTable& table) { add<Sharded>(table); }
void add_sharded_fp8_kernels(KernelTable& table) { add<ShardedFp8>(table); }

void add_two_shot_kernels(KernelTable& table) {
  add<TwoShot>(table);
  add_two_shot_leaf_kernels(table);
}

// The last two keep the rank's own row in registers.
void add_one_shot_kernels(KernelTable& table) {
  add<OneShot>(table);
  add_one_shot_leaf_kernels(table);
  Instances<OneShot, 2, kBlockScales, Rows::kMany, 2>::add<Bf16>(table);
  Instances<OneShot, 1, kBlockScales, Rows::kOne>::add<Bf16>(table);
}

}  // namespace car
