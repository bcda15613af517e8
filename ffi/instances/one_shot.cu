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

void add_decode_kernels(KernelTable&);  // in a file of their own, to compile in parallel

void add_one_shot_kernels(KernelTable& table) {
  add_any_call<OneShot>(table);
  Instances<OneShot, 2, kBlockScales, Rows::kMany>::add<Bf16, F16>(table);
  // Two ranks use one-shot at every size.
  Instances<OneShot, 2, kBlockScales, Rows::kMany, 2>::add<Bf16>(table);
  Instances<OneShot, 2, kSlim, Rows::kOne, 2>::add<Bf16>(table);
  add_experts<kExpertSum>(table);
  add_experts<kExpertGather>(table);
  add_decode_kernels(table);
}

}  // namespace car
