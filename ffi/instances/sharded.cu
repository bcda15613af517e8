#include "exchange/sharded.cuh"
#include "kernel.cuh"

void car::add_sharded_kernels(KernelTable& table) {
  add_any_call<Sharded>(table);
  add_lean<Sharded, 2, 512, 512, false>(table);
}
