#include "exchange/one_shot.cuh"
#include "kernel.cuh"

void car::add_one_shot_kernels(KernelTable& table) {
  add_any_call<OneShot>(table);
  add_full<OneShot, false, 1>(table);
  add_lean<OneShot, 2, 512, 512, false>(table);
  add_lean<OneShot, 1, 512, 512, true>(table);
  add_lean<OneShot, 1, 512, 512, true, 2>(table);
  add_lean<OneShot, 1, 512, 512, true, 4>(table);
  add_lean<OneShot, 1, 512, 512, true, 8>(table);
}
