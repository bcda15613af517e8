// Variants of one call, as CUDA graphs of chained launches, each of which runs every rank.
// A request's words are the variants: see options.cc.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <random>
#include <set>

#include "../launches.h"
#include "host/group.h"
#include "options.h"

namespace {

using Shapes = std::vector<std::optional<car::Shape>>;

constexpr car::Shape kGeneral{.general = true};
constexpr int kMostRanks = 8;
constexpr uint32_t kWorkspaceBytes = 128 << 20;
constexpr size_t kMostElements = size_t{1} << 26;  // of x, over all ranks
constexpr size_t kCheckedBytes = 128 << 10;        // at each end of a result

char* allocate(size_t bytes) {
  void* memory;
  check(cudaMalloc(&memory, bytes));
  return static_cast<char*>(memory);
}

// Enough for x, a residual and the parameters. They repeat after a prime number of values.
template <class T>
char* gaussian() {
  constexpr size_t kCount = 3 * kMostElements;
  std::mt19937 bits;
  std::normal_distribution<float> normal;
  std::vector<T> pool(1'000'003);
  for (T& value : pool) value = T(normal(bits));
  char* memory = allocate(kCount * sizeof(T));
  car::runtime::copy(memory, pool.data(), pool.size() * sizeof(T));
  for (size_t done = pool.size(); done < kCount; done *= 2) {
    car::runtime::copy(memory + done * sizeof(T), memory,
                       std::min(done, kCount - done) * sizeof(T));
  }
  return memory;
}

// What all races share.
struct Gpu {
  static Gpu& get() {
    static Gpu& gpu = *new Gpu;
    return gpu;
  }

  Gpu() {
    const float scalars[] = {0.02f, 1e-5f};
    car::runtime::copy(arrays.scalars, scalars, sizeof(scalars));
    for (char*& result : arrays.results) result = allocate(4 * kMostElements);
    for (char*& residual : residuals) residual = allocate(4 * kMostElements);
    check(cudaStreamCreate(&stream));
    check(cudaEventCreate(&start));
    check(cudaEventCreate(&stop));
  }

  car::Limits limits(int world) const {
    return {device.multiprocessors / world, device.since_hopper(), false};
  }

  // Allocating these makes a context current.
  char* const workspaces = allocate(size_t{kMostRanks} * kWorkspaceBytes);
  const car::runtime::Device device = car::runtime::describe();
  Arrays arrays{{gaussian<__nv_bfloat16>(), gaussian<__half>(), gaussian<float>()}, allocate(8)};
  char* residuals[3];  // by car::Dtype; the timed calls keep adding to these
  cudaStream_t stream;
  cudaEvent_t start, stop;
};

// Such a cluster cannot win, and over many narrow rows it would take most of a sweep's time.
bool is_half_idle(car::Shape shape, const car::Call& call) {
  return shape.cluster / 2 * shape.vectors * int(car::kWarp) * call.values_per_word() >=
         call.columns;
}

// Each kernel once.
Shapes fitting(const car::Call& call, const car::Limits& limits, bool sweep) {
  Shapes found;
  std::set<std::string> seen;
  for (const auto& shape : shapes_to_time(sweep)) {
    if (shape && is_half_idle(*shape, call)) continue;
    try {
      if (seen.insert(shape_in_words(car::Launch(call, limits, shape).spec())).second)
        found.push_back(shape);
    } catch (const std::invalid_argument&) {
      if (!shape) throw;
    }
  }
  return found;
}

size_t checked_elements(const Request& c) {
  const size_t elements = size_t(c.world) * c.rows * c.columns;
  if (c.world > kMostRanks || elements > kMostElements / 8 * std::min(c.rows, 8)) {
    throw std::invalid_argument("the case does not fit the driver's arrays");
  }
  return elements;
}

class Variants : public Race {
 public:
  explicit Variants(const Request& c)
      : elements_(checked_elements(c)),
        limits_(gpu_.limits(c.world)),
        group_(uintptr_t(gpu_.workspaces), c.world, kWorkspaceBytes, limits_, true) {
    for (int rank = 0; rank < c.world; ++rank) group_.reset(rank, 0, 1.0);
    for (int dtype = 0; dtype < 3; ++dtype) {
      const size_t size = car::Dtype(dtype) == car::Dtype::kFloat32 ? 4 : 2;
      car::runtime::copy(gpu_.residuals[dtype], gpu_.arrays.random[dtype], elements_ * size);
    }
    std::vector<car::Launch> launches;
    for (const std::string& name : c.words) {
      Variant variant = variant_of(c, name, gpu_.arrays);
      car::Call& call = variant.call;
      if (!call.exchange->local) group_.address(call.params.peers, 0, *call.exchange);
      launches.emplace_back(call, limits_, kGeneral);
      for (const auto& shape : fitting(call, limits_, c.sweep)) {
        launches.emplace_back(call, limits_, shape);
        all_.push_back({name, shape_in_words(launches.back().spec()), variant, shape});
      }
    }
    load_all(launches);
  }

  ~Variants() override {
    for (const Contender& one : all_) {
      if (one.graph) cudaGraphExecDestroy(one.graph);
    }
  }

  std::vector<Description> contenders() const override {
    std::vector<Description> found;
    for (const Contender& one : all_) {
      found.push_back(
          {{"option", one.name}, {"shape", one.shape_name}, {"swept", one.shape ? "yes" : ""}});
    }
    return found;
  }

  void start(size_t contender) override {
    Contender& one = all_.at(contender);
    car::Call call = one.variant.call;
    // The conformance tests hold every kernel to the formula. Here it is enough that the timed one
    // has the bits of the one that shares the least with it.
    if (digest(one.variant, {call, limits_, one.shape}) !=
        digest(one.variant, {call, limits_, kGeneral})) {
      throw std::runtime_error("its bits differ from the general kernel's");
    }
    // XLA gives the residual's result its operand's memory, which halves what they take of L2.
    if (car::Params& p = call.params; p.residual.data) {
      const bool wide = call.spec.residual == car::Stored::kWider;
      p.residual.data = p.out_residual.data =
          gpu_.residuals[int(wide ? car::Dtype::kFloat32 : call.spec.dtype)];
    }
    const car::Launch launch(call, limits_, one.shape);
    cudaGraph_t graph;
    check(cudaStreamBeginCapture(gpu_.stream, cudaStreamCaptureModeRelaxed));
    for (int i = 0; i < calls_; ++i) launch.run(gpu_.stream);
    check(cudaStreamEndCapture(gpu_.stream, &graph));
    check(cudaGraphInstantiate(&one.graph, graph, 0));
    check(cudaGraphDestroy(graph));
  }

  // The first replay warms the caches, and keeps the GPU busy while the host launches the second.
  float sample(size_t contender) override {
    for (cudaEvent_t event : {gpu_.start, gpu_.stop}) {
      check(cudaGraphLaunch(all_.at(contender).graph, gpu_.stream));
      check(cudaEventRecord(event, gpu_.stream));
    }
    check(cudaEventSynchronize(gpu_.stop));
    if (std::string failure = group_.failure(0); !failure.empty())
      throw std::runtime_error(failure);
    float milliseconds;
    check(cudaEventElapsedTime(&milliseconds, gpu_.start, gpu_.stop));
    return 1000 * milliseconds / calls_;
  }

 private:
  struct Contender {
    std::string name, shape_name;
    Variant variant;
    std::optional<car::Shape> shape;  // none if the library picks it
    cudaGraphExec_t graph = nullptr;
  };

  size_t digest(const Variant& variant, const car::Launch& launch) {
    for (const Result& result : variant.results)
      car::runtime::fill(result.data, 0xFF, result.bytes);
    launch.run(gpu_.stream);
    car::runtime::synchronize();
    size_t hash = 0;
    for (const Result& result : variant.results) {
      std::string part(std::min(result.bytes, kCheckedBytes), 0);
      for (size_t first : {size_t{0}, result.bytes - part.size()}) {
        car::runtime::copy(part.data(), result.data + first, part.size());
        hash = hash * 31 + std::hash<std::string>{}(part);
      }
    }
    return hash;
  }

  Gpu& gpu_ = Gpu::get();
  const size_t elements_;
  const int calls_ = std::clamp<size_t>((size_t{1} << 27) / elements_, 8, 64);
  const car::Limits limits_;
  car::Group group_;
  std::vector<Contender> all_;
};

}  // namespace

std::unique_ptr<Race> make_race(const Request& c) { return std::make_unique<Variants>(c); }

void foresee(const Request& c) try {
  const Gpu& gpu = Gpu::get();
  for (const std::string& name : c.words) {
    car::Call call = variant_of(c, name, gpu.arrays).call;
    call.params.peers.workspace_bytes = kWorkspaceBytes;
    Shapes shapes = fitting(call, gpu.limits(c.world), c.sweep);
    shapes.push_back(kGeneral);
    for (const auto& shape : shapes) {
      const car::Launch launch(call, gpu.limits(c.world), shape);
      car::kernels::start_compiling(launch.kernels().front(), gpu.device.architecture);
    }
  }
} catch (const std::invalid_argument&) {
  // Its race reports it.
}
