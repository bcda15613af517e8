// FlashInfer's stand-alone norms in CUDA C++, through its own launchers.
#include "contender.h"
#include "flashinfer/rms_norms.cuh"

namespace {

namespace peer = flashinfer::norm;
using T = __nv_bfloat16;

constexpr int kWidestHead = 1024;

T* values(char* data) { return reinterpret_cast<T*>(data); }

}  // namespace

std::vector<Contender> norm_contenders(const Case& c) {
  std::vector<Contender> found;
  const Tensors& t = c.ranks[0];
  T *x = values(t.x), *weight = values(t.weight), *out = values(t.out);
  T* residual = values(t.out_residual);
  const uint32_t m = c.rows, h = c.columns;
  for (bool pdl : {false, true}) {
    auto add = [&](const char* name, auto launch) {
      found.push_back(
          {"norm.cuh", name, "", pdl, 0, [=](int, cudaStream_t s) { check(launch(s)); }});
    };
    if (c.pattern == "in_place") {
      add("FusedAddRMSNorm", [=](cudaStream_t s) {
        return peer::FusedAddRMSNorm(out, residual, weight, m, h, h, h, kEps, pdl, s);
      });
    }
    if (c.pattern != "no_residual") continue;
    add("RMSNorm",
        [=](cudaStream_t s) { return peer::RMSNorm(x, weight, out, m, h, h, h, kEps, pdl, s); });
    if (h > kWidestHead) continue;
    add("QKRMSNorm", [=](cudaStream_t s) {
      return peer::QKRMSNorm(x, weight, out, m, 1, h, h, h, h, h, kEps, pdl, s);
    });
  }
  return found;
}
