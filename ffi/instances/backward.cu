// The norm's backward pass, alone and behind the exchanges that an untuned `auto` takes.
#include "device/exchange/local.cuh"
#include "device/exchange/one_shot.cuh"
#include "device/exchange/two_shot.cuh"
#include "instances/instances.cuh"

namespace car {
namespace {

constexpr unsigned kAnyParameters = kFloatParameters | kEpsOperand | kTwoSums;
constexpr unsigned kAnyOperands = kAnyParameters | kFloatResidual;

// A row has one block, so `kThreads` bounds its width: see _rules/_backward.py.
template <template <class> class Exchange, unsigned kFeatures, int kThreads, class... Ts>
void add(KernelTable& table) {
  (table.push_back({
       .function =
           backward_kernel<Exchange, Config<Ts, 2, kFeatures, Rows::kMany>, kThreads, kThreads>,
       .key = {kDtypeOf<Ts>, 2, kFeatures, Rows::kMany, 0, Pass::kBackward},
       .max_threads = kThreads,
       .resident_threads = kThreads,
   }),
   ...);
}

}  // namespace

void add_local_backward_kernels(KernelTable& table) {
  add<Local, kAnyOperands, 1024, Bf16, F16, float>(table);
  add<Local, kAnyParameters, 1024, Bf16, F16>(table);
  table.push_back(
      {.function = add_totals_kernel<512>, .key = {.pass = Pass::kTotals}, .max_threads = 512});
}

void add_one_shot_backward_kernels(KernelTable& table) {
  add<OneShot, kAnyOperands, 512, Bf16, F16, float>(table);
}

void add_two_shot_backward_kernels(KernelTable& table) {
  add<TwoShot, kAnyOperands, 512, Bf16, F16, float>(table);
}

}  // namespace car
