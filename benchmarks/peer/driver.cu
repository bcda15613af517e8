// Times both libraries the same way: a stream and a CUDA graph of chained calls for each rank.
// Reads "exchange pattern world rows columns" lines, and writes a JSON line for each contender.
#include <cuda_bf16.h>
#include <cuda_fp4.h>
#include <cuda_fp8.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <iostream>

#include "contender.h"

namespace {

using T = __nv_bfloat16;
constexpr int kRounds = 9;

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
  if (c.pattern == "norm") {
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
bool is_right(const Case& c) {
  const size_t h = c.columns;
  const auto weight = download<T>(c.ranks[0].weight, 0, h);
  for (size_t row : {0, c.rows / 2, c.rows - 1}) {
    std::vector<float> z(h);
    for (const Tensors& t : c.ranks) {
      const auto x = download<T>(t.x, row * h, h);
      for (size_t i = 0; i < h; ++i) z[i] += float(x[i]);
    }
    const auto residual = download<T>(c.ranks[0].residual, row * h, h);
    double squares = 0;
    for (size_t i = 0; i < h; ++i) {
      z[i] = float(T(float(T(z[i])) + float(residual[i])));
      squares += z[i] * z[i];
    }
    const float factor = 1 / std::sqrt(squares / h + kEps);
    for (const Tensors& t : c.ranks) {
      const auto kept = download<T>(t.out_residual, row * h, h);
      const Row got = read_result(c, t, row);
      for (size_t i = 0; i < h; ++i) {
        const float error = std::abs(got.values[i] - z[i] * factor * float(weight[i]));
        if (float(kept[i]) != z[i] || !(error <= got.slack[i])) return false;
      }
    }
  }
  return true;
}

class Bench {
 public:
  explicit Bench(Case& c) : case_(c), streams_(c.world), joins_(c.world) {
    const size_t elements = size_t(c.rows) * c.columns;
    calls_ = std::clamp<size_t>((size_t{1} << 27) / (elements * c.world), 4, 100);
    for (int rank = 0; rank < c.world; ++rank) {
      Tensors t{random(elements, rank + 2, 0),  random(elements, 0, 0),
                random(c.columns, 1, 1),        random(2, 0, 0),
                random(elements, 0, 0),         random(elements, 0, 0),
                random(elements / 16 + 1, 0, 0)};
      check(cudaMemcpy(t.scale, &kFp8Scale, sizeof(float), cudaMemcpyDefault));
      c.ranks.push_back(t);
      check(cudaStreamCreateWithFlags(&streams_[rank], cudaStreamNonBlocking));
      check(cudaEventCreateWithFlags(&joins_[rank], cudaEventDisableTiming));
    }
    check(cudaEventCreate(&start_));
    check(cudaEventCreate(&stop_));
  }

  ~Bench() {
    for (auto graph : graphs_) cudaGraphExecDestroy(graph);
    for (void* memory : held_) cudaFree(memory);
    for (auto stream : streams_) cudaStreamDestroy(stream);
  }

  // Records the contender's graphs, and runs them once over poisoned results.
  bool add(const Contender& contender) {
    const size_t bytes = size_t(case_.rows) * case_.columns * sizeof(T);
    for (int rank = 0; rank < case_.world; ++rank) {
      check(cudaMemset(case_.ranks[rank].out, 0xFF, bytes));
      check(cudaMemset(case_.ranks[rank].out_residual, 0xFF, bytes));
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
    return is_right(case_);
  }

  float microseconds(size_t contender) {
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
  char* random(size_t count, uint32_t seed, float centre) {
    check(cudaMalloc(&held_.emplace_back(), count * sizeof(T)));
    randomize<<<256, 256>>>(static_cast<T*>(held_.back()), count, seed, centre);
    return static_cast<char*>(held_.back());
  }

  const Case& case_;
  int calls_;
  std::vector<void*> held_;
  std::vector<cudaStream_t> streams_;
  std::vector<cudaEvent_t> joins_;
  std::vector<cudaGraphExec_t> graphs_;
  cudaEvent_t start_, stop_;
};

void run(Case c, int multiprocessors, bool sweep) {
  Bench bench(c);
  std::vector<Contender> all = our_contenders(c, multiprocessors, sweep);
  for (auto& peer : flashinfer_contenders(c, all.at(0).blocks)) all.push_back(peer);
  for (const Contender& contender : all) {
    if (bench.add(contender)) continue;
    throw std::runtime_error(contender.library + " (" + contender.setting + ") is wrong. " +
                             our_failure());
  }
  std::vector<std::vector<float>> times(all.size());
  for (int round = 0; round < kRounds; ++round) {
    for (size_t i = 0; i < all.size(); ++i) times[i].push_back(bench.microseconds(i));
  }
  if (std::string failure = our_failure(); !failure.empty()) throw std::runtime_error(failure);
  for (size_t i = 0; i < all.size(); ++i) {
    std::sort(times[i].begin(), times[i].end());
    std::printf(
        R"({"exchange": "%s", "pattern": "%s", "world": %d, "rows": %d, "columns": %d, )"
        R"("library": "%s", "setting": "%s", "pdl": %s, "blocks": %d, "us": %.3f, "spread": %.3f})"
        "\n",
        c.exchange.c_str(), c.pattern.c_str(), c.world, c.rows, c.columns, all[i].library.c_str(),
        all[i].setting.c_str(), all[i].pdl ? "true" : "false", all[i].blocks, times[i][kRounds / 2],
        times[i][kRounds * 3 / 4] - times[i][kRounds / 4]);
  }
  std::fflush(stdout);
}

}  // namespace

int main(int count, char** arguments) {
  const bool sweep = count > 1 && std::string(arguments[1]) == "--sweep";
  cudaDeviceProp device;
  check(cudaGetDeviceProperties(&device, 0));
  std::printf("{\"card\": \"%s\"}\n", device.name);
  int failures = 0;
  for (Case c; std::cin >> c.exchange >> c.pattern >> c.world >> c.rows >> c.columns;) {
    try {
      run(c, device.multiProcessorCount, sweep);
    } catch (const std::exception& error) {
      std::cerr << c.exchange << ' ' << c.pattern << " W=" << c.world << " m=" << c.rows
                << " h=" << c.columns << ": " << error.what() << '\n';
      ++failures;
    }
  }
  return failures != 0;
}
