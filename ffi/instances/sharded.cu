#include "device/exchange/sharded.cuh"
#include "instances/instances.cuh"

namespace car {

void add_sharded_kernels(KernelTable& table) {
  add_any_call<Sharded>(table);
  Instances<Sharded, 2, kFloat32Model, Rows::kMany>::add<Bf16>(table);
  Instances<Sharded, 2, kBlockScales, Rows::kMany>::add<Bf16, F16>(table);
}

}  // namespace car
