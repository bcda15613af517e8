// Times variants of one call as CUDA graphs of chained launches, each of which runs every rank.
// Reads "exchange world rows columns variant..." lines, and writes a JSON line for each variant.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdio>
#include <iostream>
#include <random>
#include <set>
#include <sstream>
#include <utility>

#include "../launches.h"
#include "../link/layout.h"
#include "host/group.h"
#include "options.h"

namespace {

using delayed::kMostRanks, delayed::kWorkspaceBytes;

using Shapes = std::vector<std::optional<car::Shape>>;

constexpr car::Shape kGeneral{.general = true};
constexpr int kRounds = 7;
constexpr size_t kMostElements = size_t{1} << 26;  // of x, over all ranks
constexpr size_t kCheckedBytes = 128 << 10;        // at each end of a result

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

char* allocate(size_t bytes) {
  void* memory;
  check(cudaMalloc(&memory, bytes));
  return static_cast<char*>(memory);
}

// Enough for x, a residual and the parameters. They repeat after a prime number of values.
template <class T>
char* gaussian(char*& unused) {
  constexpr size_t kCount = 3 * kMostElements;
  std::mt19937 bits;
  std::normal_distribution<float> normal;
  std::vector<T> pool(1'000'003);
  for (T& value : pool) value = T(normal(bits));
  char* memory = std::exchange(unused, unused + kCount * sizeof(T));
  car::runtime::copy(memory, pool.data(), pool.size() * sizeof(T));
  for (size_t done = pool.size(); done < kCount; done *= 2) {
    car::runtime::copy(memory + done * sizeof(T), memory,
                       std::min(done, kCount - done) * sizeof(T));
  }
  return memory;
}

// Laid out for the kernels of benchmarks/link. The real ones use the workspaces alone.
char* workspaces(uint32_t delay_ns) {
  char* memory = allocate(2 * delayed::kBytes);
  memory += -uintptr_t(memory) % delayed::kBytes;
  car::runtime::fill(memory + delayed::kStampsAt, 0xFF, delayed::kDelayAt - delayed::kStampsAt);
  car::runtime::copy(memory + delayed::kDelayAt, &delay_ns, sizeof(delay_ns));
  return memory;
}

struct Contender {
  std::string name, shape;
  bool chosen;  // the library picked its shape
  size_t digest;
  cudaGraphExec_t graph;
  std::vector<float> microseconds;
};

class Bench {
 public:
  Bench(bool sweep, uint32_t delay_ns)
      : workspaces_(workspaces(delay_ns)),
        device_(car::runtime::describe()),
        shapes_(shapes_to_time(sweep)) {
    char* at = workspaces_ + delayed::kInputsAt;
    arrays_ = {{gaussian<__nv_bfloat16>(at), gaussian<__half>(at), gaussian<float>(at)},
               allocate(8)};
    const float scalars[] = {0.02f, 1e-5f};
    car::runtime::copy(arrays_.scalars, scalars, sizeof(scalars));
    for (char*& result : arrays_.results) result = allocate(4 * kMostElements);
    for (char*& residual : residuals_) residual = allocate(4 * kMostElements);
    check(cudaStreamCreate(&stream_));
    check(cudaEventCreate(&start_));
    check(cudaEventCreate(&stop_));
  }

  // So that later cases compile while earlier ones are timed.
  void start_compiling(const Case& c, const std::vector<std::string>& names) try {
    for (const std::string& name : names) {
      car::Call call = variant_of(c, name, arrays_).call;
      call.params.peers.workspace_bytes = kWorkspaceBytes;
      Shapes shapes = fitting(call, limits_of(c));
      shapes.push_back(kGeneral);
      for (const auto& shape : shapes) {
        const car::Launch launch(call, limits_of(c), shape);
        car::kernels::start_compiling(launch.kernels().front(), device_.architecture);
      }
    }
  } catch (const std::invalid_argument&) {
    // `run` reports it.
  }

  void run(const Case& c, const std::vector<std::string>& names) {
    const size_t elements = size_t(c.world) * c.rows * c.columns;
    if (c.world < 1 || c.world > kMostRanks || c.rows < 1 || c.columns < 1 ||
        elements > kMostElements / 8 * std::min(c.rows, 8)) {
      throw std::invalid_argument("the case does not fit the driver's arrays");
    }
    const car::Limits limits = limits_of(c);
    car::Group group(uintptr_t(workspaces_), c.world, kWorkspaceBytes, limits, true);
    for (int rank = 0; rank < c.world; ++rank) group.reset(rank, 0, 1.0);
    const int calls = std::clamp<size_t>((size_t{1} << 27) / elements, 8, 64);

    for (int dtype = 0; dtype < 3; ++dtype) {
      const size_t size = car::Dtype(dtype) == car::Dtype::kFloat32 ? 4 : 2;
      car::runtime::copy(residuals_[dtype], arrays_.random[dtype], elements * size);
    }

    std::vector<Variant> variants;
    std::vector<car::Launch> launches;
    for (const std::string& name : names) {
      Variant& variant = variants.emplace_back(variant_of(c, name, arrays_));
      car::Call& call = variant.call;
      if (!call.exchange->local) group.address(call.params.peers, 0, *call.exchange);
      launches.emplace_back(call, limits, kGeneral);
      for (const auto& shape : fitting(call, limits)) launches.emplace_back(call, limits, shape);
    }
    load_all(launches);
    std::vector<Contender> all;
    for (size_t i = 0; i < names.size(); ++i) add(all, names[i], variants[i], limits, calls);
    for (int round = 0; round < kRounds; ++round) {
      for (Contender& one : all) one.microseconds.push_back(microseconds(one.graph) / calls);
    }
    if (std::string failure = group.failure(0); !failure.empty()) throw std::runtime_error(failure);
    for (Contender& one : all) {
      check(cudaGraphExecDestroy(one.graph));
      report(c, one);
    }
  }

 private:
  void add(std::vector<Contender>& all, const std::string& name, const Variant& variant,
           const car::Limits& limits, int calls) {
    // The conformance tests hold every kernel to the formula. Here it is enough that the timed one
    // has the bits of the one that shares the least with it.
    const size_t expected = digest(variant, {variant.call, limits, kGeneral});
    for (const auto& shape : fitting(variant.call, limits)) {
      const car::Launch launch(variant.call, limits, shape);
      const std::string text = shape_in_words(launch.spec());
      if (digest(variant, launch) != expected) {
        throw std::runtime_error(name + " (" + text + ") differs from the general kernel");
      }
      // XLA gives the residual's result its operand's memory, which halves what they take of L2.
      car::Call in_place = variant.call;
      if (car::Params& p = in_place.params; p.residual.data) {
        const car::Dtype dtype = in_place.spec.residual == car::Stored::kWider
                                     ? car::Dtype::kFloat32
                                     : in_place.spec.dtype;
        p.residual.data = p.out_residual.data = residuals_[int(dtype)];
      }
      all.push_back({name, text, !shape, expected, record({in_place, limits, shape}, calls)});
    }
  }

  car::Limits limits_of(const Case& c) const {
    return {device_.multiprocessors / std::max(c.world, 1), device_.since_hopper(), false};
  }

  // Each kernel once.
  Shapes fitting(const car::Call& call, const car::Limits& limits) const {
    Shapes found;
    std::set<std::string> seen;
    for (const auto& shape : shapes_) {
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

  // Such a cluster cannot win, and over many narrow rows it would take most of a sweep's time.
  static bool is_half_idle(car::Shape shape, const car::Call& call) {
    return shape.cluster / 2 * shape.vectors * int(car::kWarp) * call.values_per_word() >=
           call.columns;
  }

  size_t digest(const Variant& variant, const car::Launch& launch) {
    for (const Result& result : variant.results)
      car::runtime::fill(result.data, 0xFF, result.bytes);
    launch.run(stream_);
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

  cudaGraphExec_t record(const car::Launch& launch, int calls) {
    cudaGraph_t graph;
    cudaGraphExec_t ready;
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeRelaxed));
    for (int i = 0; i < calls; ++i) launch.run(stream_);
    check(cudaStreamEndCapture(stream_, &graph));
    check(cudaGraphInstantiate(&ready, graph, 0));
    check(cudaGraphDestroy(graph));
    return ready;
  }

  // The first replay warms the caches, and keeps the GPU busy while the host launches the second.
  float microseconds(cudaGraphExec_t graph) {
    check(cudaGraphLaunch(graph, stream_));
    check(cudaEventRecord(start_, stream_));
    check(cudaGraphLaunch(graph, stream_));
    check(cudaEventRecord(stop_, stream_));
    check(cudaEventSynchronize(stop_));
    float milliseconds;
    check(cudaEventElapsedTime(&milliseconds, start_, stop_));
    return 1000 * milliseconds;
  }

  static void report(const Case& c, Contender& one) {
    std::vector<float>& us = one.microseconds;
    std::ranges::sort(us);
    std::printf(R"({"exchange": "%s", "world": %d, "rows": %d, "columns": %d, "option": "%s", )"
                R"("shape": "%s", "chosen": %s, "digest": "%zx", "us": %.3f, "spread": %.3f})"
                "\n",
                c.exchange.c_str(), c.world, c.rows, c.columns, one.name.c_str(), one.shape.c_str(),
                one.chosen ? "true" : "false", one.digest, us[kRounds / 2],
                us[kRounds * 3 / 4] - us[kRounds / 4]);
    std::fflush(stdout);
  }

  char* const workspaces_;  // allocating these makes a context current
  const car::runtime::Device device_;
  const Shapes shapes_;
  Arrays arrays_;
  char* residuals_[3];  // by car::Dtype; the timed calls keep adding to these
  cudaStream_t stream_;
  cudaEvent_t start_, stop_;
};

}  // namespace

int run_driver(const std::vector<std::string>& arguments) try {
  cudaDeviceProp device;
  check(cudaGetDeviceProperties(&device, 0));
  const std::string flag = arguments.empty() ? "" : arguments[0];
  Bench bench(flag == "--sweep", flag.starts_with("--delay=") ? std::stoi(flag.substr(8)) : 0);
  std::printf("{\"card\": \"%s\"}\n", device.name);
  std::vector<std::pair<Case, std::vector<std::string>>> cases;
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream words(line);
    Case c{};
    words >> c.exchange >> c.world >> c.rows >> c.columns;
    std::vector<std::string> names;
    for (std::string name; words >> name;) names.push_back(name);
    bench.start_compiling(c, names);
    cases.emplace_back(c, names);
  }
  int failures = 0;
  for (const auto& [c, names] : cases) {
    try {
      bench.run(c, names);
    } catch (const std::exception& error) {
      std::cerr << c.exchange << " W=" << c.world << " m=" << c.rows << " h=" << c.columns << ": "
                << error.what() << '\n';
      ++failures;
    }
  }
  return failures != 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
