// The norm of short rows, such as attention heads, without an exchange.
#include "device/exchange/local.cuh"
#include "instances/instances.cuh"

namespace car {
namespace {

// An expert source has a whole warp fetch each row's terms.
constexpr unsigned kAnyEpilogue = kFull & ~(kExpertSum | kExpertGather);

template <int K, unsigned kFeatures, int kResident>
using Narrow = Instances<Local, K, kFeatures, Rows::kNarrow, 0, 128, kResident>;

}  // namespace

void add_narrow_kernels(KernelTable& table) {
  Narrow<2, kAnyEpilogue, 512>::add<Bf16, F16, float>(table);
  Narrow<1, kFloat32Model, 1280>::add<Bf16>(table);
  Narrow<2, kFloat32Model, 1024>::add<Bf16, F16>(table);
  Narrow<1, kSlim, 1536>::add<Bf16>(table);
  Narrow<2, kSlim, 1024>::add<Bf16, F16>(table);
  Narrow<4, kFloat32Model, 768>::add<float>(table);
}

}  // namespace car
