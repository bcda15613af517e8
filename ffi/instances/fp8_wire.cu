#include "exchange/fp8_wire.cuh"
#include "exchange/sharded.cuh"
#include "kernel.cuh"

void car::add_fp8_wire_kernels(KernelTable& table) {
  add_any_call<Fp8Wire, 4>(table);
  add_any_call<ShardedFp8, 4>(table);
}
