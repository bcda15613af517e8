// Every kernel here has two vectors a thread, so that any start's rows lie as any finish expects.
#include "device/exchange/start_and_finish.cuh"
#include "instances/instances.cuh"

namespace car {
namespace {

template <Rows kRows, class... Ts>
void add_starts(KernelTable& table) {
  (table.push_back({.function = start_kernel<Config<Ts, 2, kSlim, kRows>, 512>,
                    .key = {kDtypeOf<Ts>, 2, kSlim, kRows},
                    .max_threads = 512,
                    .resident_threads = 512}),
   ...);
}

}  // namespace

void add_start_kernels(KernelTable& table) {
  add_starts<Rows::kMany, Bf16, F16, float>(table);
  add_starts<Rows::kGeneral, Bf16, F16, float>(table);
}

void add_finish_kernels(KernelTable& table) {
  Instances<Finish, 2, kFull, Rows::kGeneral>::add<Bf16, F16, float>(table);
  Instances<Finish, 2, kFull, Rows::kOne>::add<Bf16, F16>(table);
  Instances<Finish, 2, kFloat32Model, Rows::kOne>::add<Bf16>(table);
}

}  // namespace car
