#include "exchange/one_shot_pull.cuh"
#include "exchange/two_shot.cuh"
#include "kernel.cuh"

void car::add_pull_kernels(KernelTable& table) {
  add_any_call<OneShotPull>(table);
  add_any_call<SwitchTwoShot>(table);
}
