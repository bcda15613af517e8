#include "exchange/two_shot.cuh"
#include "kernel.cuh"

void car::add_two_shot_kernels(KernelTable& table) {
  add_any_call<TwoShot>(table);
  add_lean<TwoShot, 2, 512, 512, false>(table);
}
