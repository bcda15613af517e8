#include "device/exchange/fp8_wire.cuh"
#include "device/exchange/sharded.cuh"
#include "instances/instances.cuh"

namespace car {

void add_fp8_wire_kernels(KernelTable& table) { add_any_call<Fp8Wire, 4>(table); }

void add_sharded_fp8_kernels(KernelTable& table) { add_any_call<ShardedFp8, 4>(table); }

}  // namespace car
