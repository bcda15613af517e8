#include "device/exchange/one_shot_pull.cuh"
#include "device/exchange/two_shot.cuh"
#include "instances/instances.cuh"

namespace car {

void add_pull_kernels(KernelTable& table) { add_any_call<OneShotPull>(table); }

void add_switch_two_shot_kernels(KernelTable& table) {
  add_any_call<SwitchTwoShot>(table);
  Instances<SwitchTwoShot, 2, kFloat32Model | kMulticast, Rows::kMany>::add<Bf16>(table);
}

}  // namespace car
