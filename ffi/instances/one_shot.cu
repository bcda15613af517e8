#include "exchange/one_shot.cuh"
#include "kernel.cuh"

void car::add_one_shot_kernels(KernelTable& table) {
  add_any_call<OneShot>(table);
  Instances<OneShot, 2, kBlockScales, Rows::kMany>::add<Bf16, F16>(table);
  // Two ranks use one-shot at every size.
  Instances<OneShot, 2, kBlockScales, Rows::kMany, 2>::add<Bf16>(table);
  Instances<OneShot, 2, kExperts, Rows::kMany, 2>::add<Bf16>(table);
}
