// One-shot between two ranks, which use it at every size.
#include "device/exchange/one_shot.cuh"
#include "instances/instances.cuh"

namespace car {
namespace {

// The last has room for two rows on a multiprocessor at once.
template <unsigned kSource>
void add_experts(KernelTable& table) {
  Instances<OneShot, 2, kSource, Rows::kMany, 2>::template add<Bf16>(table);
  Instances<OneShot, 2, kSource, Rows::kOne, 2>::template add<Bf16>(table);
  Instances<OneShot, 4, kSource, Rows::kOne, 2, 256, 512>::template add<Bf16>(table);
}

}  // namespace

void add_pair_kernels(KernelTable& table) {
  OptionInstances<OneShot, 2, Rows::kMany, 2>::add(table);
  Instances<OneShot, 2, kMulticast, Rows::kMany, 2>::add<Bf16>(table);
  Instances<OneShot, 2, kBlockScales, Rows::kMany, 2>::add<Bf16, F16>(table);

  OptionInstances<OneShot, 2, Rows::kOne, 2>::add(table);
  Instances<OneShot, 2, kMulticast, Rows::kOne, 2>::add<Bf16>(table);
  Instances<OneShot, 2, kBlockScales, Rows::kOne, 2>::add<Bf16>(table);
  Instances<OneShot, 2, kSlim, Rows::kOne, 2>::add<Bf16, F16>(table);

  add_experts<kExpertSum>(table);
  add_experts<kExpertGather>(table);
}

}  // namespace car
