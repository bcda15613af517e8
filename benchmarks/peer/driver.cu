// Times both libraries the same way: a stream and a CUDA graph of chained calls for each rank.
// Reads "exchange pattern world rows columns rivals |skipped|names|" lines, and writes a JSON line
// for each contender and one for the end of each case. A failure is the last line, because only a
// new process is rid of a kernel that spins.
#include <cuda_bf16.h>
#include <cuda_fp4.h>
#include <cuda_fp8.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <iostream>

#include "arena.h"
#include "contender.h"
#include "watchdog.h"

namespace {

using T = __nv_bfloat16;
constexpr int kRounds = 9;
// The trtllm kernels round to bfloat16 after each rank. All others round the sum once, as we do.
constexpr float kRoundedSumSlack = 1.0f / 16;

__global__ void randomize(T* values, size_t count, uint32_t seed, float centre) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    uint64_t bits = (i + (uint64_t(seed) << 40)) * 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 31) * 0xBF58476D1CE4E5B9;
    values[i] = centre + (bits >> 40) / float(1 << 24) - 0.5f;
  }
}

// Holds every stream until the host has launched all the graphs.
__global__ void hold(long long cycles) {
  for (const long long start = clock64(); clock64() - start < cycles;) {
  }
}

template <class V>
std::vector<V> download(const char* from, size_t first, size_t count) {
  std::vector<V> values(count);
  check(cudaMemcpy(values.data(), from + first * sizeof(V), count * sizeof(V), cudaMemcpyDefault));
  return values;
}

// What a rank's result row stands for, and how far rounding may have moved each value.
struct Row {
  std::vector<float> values, slack;
};

Row read_result(const Case& c, const Tensors& t, size_t row) {
  const size_t h = c.columns;
  Row out;
  auto add = [&](float value, float relative, float absolute) {
    out.values.push_back(value);
    out.slack.push_back(std::abs(value) * relative + absolute);
  };
  if (c.pattern != "fp8" && c.pattern != "nvfp4") {
    for (T v : download<T>(t.out, row * h, h)) add(float(v), 0.02f, 0.02f);
  } else if (c.pattern == "fp8") {
    for (auto v : download<__nv_fp8_e4m3>(t.out, row * h, h))
      add(float(v) * kFp8Scale, 0.08f, 0.02f);
  } else {
    const auto codes = download<uint8_t>(t.out, row * h / 2, h / 2);
    const auto scales = download<__nv_fp8_e4m3>(t.out_scales, row * h / 16, h / 16);
    for (size_t i = 0; i < h; ++i) {
      __nv_fp4_e2m1 code;
      code.__x = codes[i / 2] >> i % 2 * 4 & 0xF;
      const float scale = float(scales[i / 16]) * kFp8Scale;
      add(float(code) * scale, 0.02f, 1.02f * scale);
    }
  }
  return out;
}

// The first, a middle and the last row of every rank, against the formula on the host.
bool is_right(const Case& c, float sum_slack) {
  const size_t h = c.columns;
  const auto weight = download<T>(c.ranks[0].weight, 0, h);
  for (size_t row : {0, c.rows / 2, c.rows - 1}) {
    std::vector<float> z(h);
    for (const Tensors& t : c.ranks) {
      const auto x = download<T>(t.x, row * h, h);
      for (size_t i = 0; i < h; ++i) z[i] += float(x[i]);
    }
    const bool adds = c.ranks[0].residual;
    const auto residual =
        adds ? download<T>(c.ranks[0].residual, row * h, h) : std::vector<T>(h, T(0.0f));
    double squares = 0;
    for (size_t i = 0; i < h; ++i) {
      z[i] = float(T(float(T(z[i])) + float(residual[i])));
      squares += z[i] * z[i];
    }
    const float factor = 1 / std::sqrt(squares / h + kEps);
    for (const Tensors& t : c.ranks) {
      const auto kept = download<T>(adds ? t.out_residual : t.x, row * h, h);
      const Row got = read_result(c, t, row);
      for (size_t i = 0; i < h; ++i) {
        const float error = std::abs(got.values[i] - float(kept[i]) * factor * float(weight[i]));
        if (!(std::abs(float(kept[i]) - z[i]) <= sum_slack && error <= got.slack[i])) return false;
      }
    }
  }
  return true;
}

class Bench {
 public:
  explicit Bench(Case& c) : case_(c), streams_(c.world), joins_(c.world) {
    const size_t elements = size_t(c.rows) * c.columns;
    calls_ = std::clamp<size_t>((size_t{1} << 27) / (elements * c.world), 4, 100) / 2 * 2;
    for (int rank = 0; rank < c.world; ++rank) {
      Tensors t{random(elements, rank + 2, 0),  random(elements, 0, 0),
                random(c.columns, 1, 1),        random(2, 0, 0),
                random(elements, 0, 0),         random(elements, 0, 0),
                random(elements / 16 + 1, 0, 0)};
      check(cudaMemcpy(t.scale, &kFp8Scale, sizeof(float), cudaMemcpyDefault));
      if (c.pattern == "no_residual") t.residual = t.out_residual = nullptr;
      if (c.pattern == "in_place") t.spare = random(elements, 0, 0);
      c.ranks.push_back(t);
      check(cudaStreamCreateWithFlags(&streams_[rank], cudaStreamNonBlocking));
      check(cudaEventCreateWithFlags(&joins_[rank], cudaEventDisableTiming));
    }
    check(cudaEventCreate(&start_));
    check(cudaEventCreate(&stop_));
  }

  ~Bench() {
    for (auto graph : graphs_) cudaGraphExecDestroy(graph);
    arena::release_all();
    for (auto stream : streams_) cudaStreamDestroy(stream);
  }

  // Records the contender's graphs, and runs them once over poisoned results.
  bool add(const Contender& contender) {
    const size_t bytes = size_t(case_.rows) * case_.columns * sizeof(T);
    for (int rank = 0; rank < case_.world; ++rank) {
      check(cudaMemset(case_.ranks[rank].out, 0xFF, bytes));
      if (char* kept = case_.ranks[rank].out_residual) check(cudaMemset(kept, 0xFF, bytes));
      cudaGraph_t graph;
      check(cudaStreamBeginCapture(streams_[rank], cudaStreamCaptureModeRelaxed));
      for (int i = 0; i < calls_; ++i) contender.launch(rank, streams_[rank]);
      check(cudaStreamEndCapture(streams_[rank], &graph));
      check(cudaGraphInstantiate(&graphs_.emplace_back(), graph));
      check(cudaGraphUpload(graphs_.back(), streams_[rank]));
      check(cudaGraphDestroy(graph));
    }
    check(cudaDeviceSynchronize());
    microseconds(graphs_.size() / case_.world - 1);
    if (case_.pattern == "in_place") run_once_afresh(contender, bytes);
    return is_right(case_, contender.library == "trtllm" ? kRoundedSumSlack : 0);
  }

  float microseconds(size_t contender) {
    const watchdog::Deadline deadline;
    hold<<<1, 1, 0, streams_[0]>>>(100'000 * (case_.world + 1));
    check(cudaEventRecord(start_, streams_[0]));
    for (int rank = 0; rank < case_.world; ++rank) {
      check(cudaStreamWaitEvent(streams_[rank], start_));
      check(cudaGraphLaunch(graphs_[contender * case_.world + rank], streams_[rank]));
      check(cudaEventRecord(joins_[rank], streams_[rank]));
    }
    for (auto join : joins_) check(cudaStreamWaitEvent(streams_[0], join));
    check(cudaEventRecord(stop_, streams_[0]));
    check(cudaEventSynchronize(stop_));
    float milliseconds;
    check(cudaEventElapsedTime(&milliseconds, start_, stop_));
    return 1000 * milliseconds / calls_;
  }

 private:
  // A call in place finds its operands in the results, and a chain of them keeps adding.
  void run_once_afresh(const Contender& contender, size_t bytes) {
    const Tensors& t = case_.ranks[0];
    char* x = contender.library == "norm.cuh" ? t.out : t.spare;
    check(cudaMemcpy(x, t.x, bytes, cudaMemcpyDefault));
    check(cudaMemcpy(t.out_residual, t.residual, bytes, cudaMemcpyDefault));
    check(cudaDeviceSynchronize());
    contender.launch(0, streams_[0]);
    check(cudaDeviceSynchronize());
  }

  char* random(size_t count, uint32_t seed, float centre) {
    char* memory = arena::take(count * sizeof(T));
    randomize<<<256, 256>>>(reinterpret_cast<T*>(memory), count, seed, centre);
    return memory;
  }

  const Case& case_;
  int calls_;
  std::vector<cudaStream_t> streams_;
  std::vector<cudaEvent_t> joins_;
  std::vector<cudaGraphExec_t> graphs_;
  cudaEvent_t start_, stop_;
};

// Contenders that share a kernel, and so are likely to share a fault.
std::string family_of(const Contender& one) {
  return one.library + " " + one.strategy + (one.pdl ? " PDL" : "");
}

std::string name_of(const Contender& one) {
  return family_of(one) + ": " + one.setting + ", " + std::to_string(one.blocks) + " blocks";
}

std::vector<Contender> gather(const Case& c, const std::string& skipped, int multiprocessors,
                              bool sweep) {
  auto wanted = [&](const std::string& name) {
    return skipped.find("|" + name + "|") == std::string::npos;
  };
  std::vector<Contender> all = our_contenders(c, multiprocessors, sweep);
  auto add = [&](const char* library, auto make) {
    if (!wanted(library)) return;
    watchdog::blame(library);
    for (const Contender& one : make()) all.push_back(one);
  };
  add("trtllm", [&] { return trtllm_contenders(c, all.at(0).blocks); });
  add("mnnvl", [&] { return mnnvl_contenders(c, multiprocessors); });
  add("norm.cuh", [&] { return norm_contenders(c); });
  auto unwanted = [&](auto& one) { return !wanted(name_of(one)) || !wanted(family_of(one)); };
  all.erase(std::remove_if(all.begin(), all.end(), unwanted), all.end());
  return all;
}

void time_all(const Case& c, Bench& bench, const std::vector<Contender>& all) {
  for (const Contender& contender : all) {
    watchdog::blame(name_of(contender));
    if (!bench.add(contender)) throw std::runtime_error("wrong result. " + our_failure());
  }
  std::vector<std::vector<float>> times(all.size());
  for (int round = 0; round < kRounds; ++round) {
    for (size_t i = 0; i < all.size(); ++i) {
      watchdog::blame(name_of(all[i]));
      times[i].push_back(bench.microseconds(i));
    }
  }
  watchdog::blame("");
  if (std::string failure = our_failure(); !failure.empty()) throw std::runtime_error(failure);
  for (size_t i = 0; i < all.size(); ++i) {
    std::sort(times[i].begin(), times[i].end());
    std::printf(R"({"exchange": "%s", "pattern": "%s", "world": %d, "rows": %d, "columns": %d, )"
                R"("library": "%s", "strategy": "%s", "setting": "%s", "pdl": %s, "blocks": %d, )"
                R"("us": %.3f, "spread": %.3f})"
                "\n",
                c.exchange.c_str(), c.pattern.c_str(), c.world, c.rows, c.columns,
                all[i].library.c_str(), all[i].strategy.c_str(), all[i].setting.c_str(),
                all[i].pdl ? "true" : "false", all[i].blocks, times[i][kRounds / 2],
                times[i][kRounds * 3 / 4] - times[i][kRounds / 4]);
  }
  std::puts(R"({"done": true})");
  std::fflush(stdout);
}

void run(Case c, const std::string& skipped, int multiprocessors, bool sweep) {
  watchdog::blame("");
  // A destructor could wait for a kernel that never ends, so a failure does not unwind this.
  Bench bench(c);
  try {
    time_all(c, bench, gather(c, skipped, multiprocessors, sweep));
  } catch (const std::exception& error) {
    watchdog::fail(error.what());
  }
}

}  // namespace

int run_driver(const std::vector<std::string>& arguments) try {
  const bool sweep = !arguments.empty() && arguments[0] == "--sweep";
  cudaDeviceProp device;
  check(cudaGetDeviceProperties(&device, 0));
  std::printf("{\"card\": \"%s\"}\n", device.name);
  std::fflush(stdout);
  for (Case c; std::cin >> c.exchange >> c.pattern >> c.world >> c.rows >> c.columns >> c.rivals;) {
    std::string skipped;
    std::getline(std::cin, skipped);
    run(c, skipped, device.multiProcessorCount, sweep);
  }
  return 0;
} catch (const std::exception& error) {
  watchdog::fail(error.what());
}
