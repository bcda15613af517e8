// A short kernel table in place of ffi/instances/: each exchange once, in bfloat16.
#include "exchange/fp8_wire.cuh"
#include "exchange/one_shot.cuh"
#include "exchange/one_shot_pull.cuh"
#include "exchange/sharded.cuh"
#include "exchange/two_shot.cuh"
#include "kernel.cuh"

namespace car {

template <template <class> class... Exchanges>
static void add(KernelTable& table) {
  (Instances<Exchanges, 2, kFull, Rows::kMany>::template add<Bf16>(table), ...);
}

void add_local_kernels(KernelTable&) {}
void add_pull_kernels(KernelTable& table) { add<OneShotPull, SwitchTwoShot>(table); }
void add_two_shot_kernels(KernelTable& table) { add<TwoShot>(table); }
void add_sharded_kernels(KernelTable& table) { add<Sharded>(table); }
void add_fp8_wire_kernels(KernelTable& table) { add<Fp8Wire, ShardedFp8>(table); }

// The second of these, and the decode kernel, keep the rank's own row in registers.
void add_one_shot_kernels(KernelTable& table) {
  add<OneShot>(table);
  Instances<OneShot, 2, kBlockScales, Rows::kMany, 2>::add<Bf16>(table);
}

void add_decode_kernels(KernelTable& table) {
  Instances<OneShot, 1, kBlockScales, Rows::kOne>::add<Bf16>(table);
}

}  // namespace car
