// The part of runtime.h that is cuBLASLt's. JAX's CUDA plugin has loaded that library already.
#include <dlfcn.h>

#include <array>
#include <map>
#include <mutex>
#include <stdexcept>

#include "host/runtime.h"

namespace car::runtime {
namespace {

// From cublasLt.h and library_types.h, which a build then does not need.
constexpr int kDataTypes[] = {14, 2, 0};  // in the order of Dtype
constexpr int kFloat32 = 0, kComputeInFloat32 = 68;
enum Description { kTransposeA = 3, kTransposeB = 4, kMultiprocessors = 15 };
enum Preference { kMostScratch = 1, kReductions = 3, kFirstAlignment = 5, kLastAlignment = 8 };
constexpr uint32_t kReduceInFloat32 = 2;
constexpr int kClusterShape = 8;
enum Cluster : uint16_t { kNone = 0, k1x1 = 2, k2x1, k4x1, k1x2, k2x2, k4x2 };

struct Candidate {
  uint64_t algorithm[8];
  size_t scratch;
  int status;
  float waves;
  int reserved[4];
};

void* library() {
  for (int only_loaded : {RTLD_NOLOAD, 0}) {
    for (const char* name : {"libcublasLt.so.13", "libcublasLt.so.12"}) {
      if (void* found = dlopen(name, RTLD_NOW | only_loaded)) return found;
    }
  }
  throw std::runtime_error("cuBLASLt is missing; install it, or set JAX_CUSTOM_AR_OVERLAP=0");
}

template <class... Arguments>
int tried(const char* name, Arguments... arguments) {
  static void* const opened = library();
  const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(opened, name));
  return function ? function(arguments...) : -1;
}

void cublas(const char* name, auto... arguments) {
  if (const int status = tried(name, arguments...)) {
    throw std::runtime_error(name + (" failed with status " + std::to_string(status)));
  }
}

// Its matrices are column-major, so it makes the transpose from the sides in the other order. A
// plan is never destroyed.
struct Plan {
  Plan(void* handle, const Product& p) {
    cublas("cublasLtMatmulDescCreate", &description, kComputeInFloat32, kFloat32);
    auto describe = [&](int attribute, int value) {
      cublas("cublasLtMatmulDescSetAttribute", description, attribute, &value, sizeof(value));
    };
    describe(kTransposeA, p.right_transposed);
    describe(kTransposeB, p.left_transposed);
    describe(kMultiprocessors, p.multiprocessors);
    auto layout = [](Dtype dtype, uint64_t rows, uint64_t columns, bool transposed) {
      if (transposed) std::swap(rows, columns);
      void* made = nullptr;
      cublas("cublasLtMatrixLayoutCreate", &made, kDataTypes[int(dtype)], columns, rows, columns);
      return made;
    };
    right = layout(p.dtype, p.depth, p.columns, p.right_transposed);
    left = layout(p.dtype, p.rows, p.depth, p.left_transposed);
    out = layout(p.out_dtype, p.rows, p.columns, false);
    chosen = choose(handle, p);
    if (p.multiprocessors) keep_to_pairs(handle, p.scratch.size());
  }

  Candidate choose(void* handle, const Product& p) const {
    void* preference = nullptr;
    cublas("cublasLtMatmulPreferenceCreate", &preference);
    auto prefer = [&](int attribute, auto value) {
      cublas("cublasLtMatmulPreferenceSetAttribute", preference, attribute, &value, sizeof(value));
    };
    prefer(kMostScratch, uint64_t(p.scratch.size()));
    prefer(kReductions, kReduceInFloat32);
    for (int at = kFirstAlignment; at <= kLastAlignment; ++at) prefer(at, uint32_t(kWordBytes));
    Candidate best;
    int count = 0;
    cublas("cublasLtMatmulAlgoGetHeuristic", handle, description, right, left, out, out, preference,
           1, &best, &count);
    cublas("cublasLtMatmulPreferenceDestroy", preference);
    if (!count) throw std::runtime_error("cuBLASLt has no kernel for a matmul");
    return best;
  }

  // Larger clusters do not all fit around the exchange's blocks, and the rest then run afterwards.
  void keep_to_pairs(void* handle, size_t scratch) {
    Candidate paired = chosen, checked;
    Cluster shape = kNone;
    size_t written = 0;
    cublas("cublasLtMatmulAlgoConfigGetAttribute", paired.algorithm, kClusterShape, &shape,
           sizeof(shape), &written);
    if (shape <= k2x1 || shape == k1x2) return;
    shape = shape == k4x1 || shape == k4x2 ? k2x1 : k1x2;
    cublas("cublasLtMatmulAlgoConfigSetAttribute", paired.algorithm, kClusterShape, &shape,
           sizeof(shape));
    const bool refused = tried("cublasLtMatmulAlgoCheck", handle, description, right, left, out,
                               out, paired.algorithm, &checked);
    if (!refused && checked.scratch <= scratch) chosen = paired;
  }

  void *description = nullptr, *left, *right, *out;
  Candidate chosen;
};

// A context's handle, and its plan for the product.
std::pair<void*, const Plan&> plan_for(const Product& p) {
  static std::mutex mutex;
  static auto& handles = *new std::map<uintptr_t, void*>;
  static auto& plans = *new std::map<std::array<int64_t, 10>, Plan>;
  std::lock_guard lock(mutex);
  void*& handle = handles[context()];
  if (!handle) cublas("cublasLtCreate", &handle);
  const std::array<int64_t, 10> key{int64_t(context()), p.rows,
                                    p.columns,          p.depth,
                                    p.left_transposed,  p.right_transposed,
                                    int(p.dtype),       int(p.out_dtype),
                                    p.multiprocessors,  int64_t(p.scratch.size())};
  return {handle, plans.try_emplace(key, handle, p).first->second};
}

}  // namespace

void multiply(const Product& p, void* stream) {
  const auto [handle, plan] = plan_for(p);
  const float one = 1, zero = 0;
  cublas("cublasLtMatmul", handle, plan.description, &one, p.right, plan.right, p.left, plan.left,
         &zero, p.out, plan.out, p.out, plan.out, plan.chosen.algorithm, p.scratch.data(),
         p.scratch.size(), stream);
}

}  // namespace car::runtime
