#include "exchange/sharded.cuh"
#include "kernel.cuh"

void car::add_sharded_kernels(KernelTable& table) {
  add_any_call<Sharded>(table);
  Instances<Sharded, 2, kBlockScales, Rows::kMany>::add<Bf16, F16>(table);
}
