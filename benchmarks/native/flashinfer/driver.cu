// Times both libraries the same way: a stream and a CUDA graph of chained calls for each rank.
// A request's one word says which strategies FlashInfer may use: see contender.h.
#include <cuda_bf16.h>
#include <cuda_fp8.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "arena.h"
#include "contender.h"

namespace {

using T = __nv_bfloat16;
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
  if (c.pattern != "fp8") {
    for (T v : download<T>(t.out, row * h, h)) add(float(v), 0.02f, 0.02f);
  } else {
    for (auto v : download<__nv_fp8_e4m3>(t.out, row * h, h))
      add(float(v) * kFp8Scale, 0.08f, 0.02f);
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

// FlashInfer's kernels have no deadline, and only a new process is rid of one that spins. So this
// ends the process unless its scope ends in two seconds. The longest chain takes milliseconds.
struct Deadline {
  Deadline() { alarm(2); }
  ~Deadline() { alarm(0); }
};

class Bench : public Race {
 public:
  explicit Bench(const Request& r)
      : case_{r.exchange, r.pattern, r.world, r.rows, r.columns, r.words.at(0)},
        streams_(r.world),
        joins_(r.world) {
    Case& c = case_;
    const size_t elements = size_t(c.rows) * c.columns;
    calls_ = std::clamp<size_t>((size_t{1} << 27) / (elements * c.world), 4, 100) / 2 * 2;
    for (int rank = 0; rank < c.world; ++rank) {
      Tensors t{random(elements, rank + 2, 0), random(elements, 0, 0),
                random(c.columns, 1, 1),       random(2, 0, 0),
                random(elements, 0, 0),        random(elements, 0, 0)};
      check(cudaMemcpy(t.scale, &kFp8Scale, sizeof(float), cudaMemcpyDefault));
      if (c.pattern == "no_residual") t.residual = t.out_residual = nullptr;
      if (c.pattern == "in_place") t.spare = random(elements, 0, 0);
      c.ranks.push_back(t);
      check(cudaStreamCreateWithFlags(&streams_[rank], cudaStreamNonBlocking));
      check(cudaEventCreateWithFlags(&joins_[rank], cudaEventDisableTiming));
    }
    check(cudaEventCreate(&start_));
    check(cudaEventCreate(&stop_));

    int multiprocessors;
    check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, 0));
    all_ = our_contenders(c, multiprocessors, r.sweep);
    for (const auto& more : {trtllm_contenders(c, all_.at(0).blocks),
                             mnnvl_contenders(c, multiprocessors), norm_contenders(c)}) {
      all_.insert(all_.end(), more.begin(), more.end());
    }
    graphs_.resize(all_.size());
  }

  ~Bench() override {
    for (const auto& of_ranks : graphs_) {
      for (auto graph : of_ranks) cudaGraphExecDestroy(graph);
    }
    arena::release_all();
    for (auto stream : streams_) cudaStreamDestroy(stream);
  }

  std::vector<Description> contenders() const override {
    std::vector<Description> found;
    for (const Contender& one : all_) {
      found.push_back({{"library", one.library},
                       {"strategy", one.strategy},
                       {"setting", one.setting},
                       {"blocks", std::to_string(one.blocks)},
                       {"pdl", one.pdl ? "yes" : ""}});
    }
    return found;
  }

  // Runs the graphs once over poisoned results.
  void start(size_t index) override {
    const Contender& contender = all_.at(index);
    const size_t bytes = size_t(case_.rows) * case_.columns * sizeof(T);
    for (int rank = 0; rank < case_.world; ++rank) {
      check(cudaMemset(case_.ranks[rank].out, 0xFF, bytes));
      if (char* kept = case_.ranks[rank].out_residual) check(cudaMemset(kept, 0xFF, bytes));
      cudaGraph_t graph;
      check(cudaStreamBeginCapture(streams_[rank], cudaStreamCaptureModeRelaxed));
      for (int i = 0; i < calls_; ++i) contender.launch(rank, streams_[rank]);
      check(cudaStreamEndCapture(streams_[rank], &graph));
      check(cudaGraphInstantiate(&graphs_[index].emplace_back(), graph));
      check(cudaGraphUpload(graphs_[index].back(), streams_[rank]));
      check(cudaGraphDestroy(graph));
    }
    check(cudaDeviceSynchronize());
    sample(index);
    if (case_.pattern == "in_place") run_once_afresh(contender, bytes);
    if (!is_right(case_, contender.library == "trtllm" ? kRoundedSumSlack : 0)) {
      throw std::runtime_error("its result is wrong");
    }
  }

  float sample(size_t index) override {
    const Deadline deadline;
    hold<<<1, 1, 0, streams_[0]>>>(100'000 * (case_.world + 1));
    check(cudaEventRecord(start_, streams_[0]));
    for (int rank = 0; rank < case_.world; ++rank) {
      check(cudaStreamWaitEvent(streams_[rank], start_));
      check(cudaGraphLaunch(graphs_.at(index).at(rank), streams_[rank]));
      check(cudaEventRecord(joins_[rank], streams_[rank]));
    }
    for (auto join : joins_) check(cudaStreamWaitEvent(streams_[0], join));
    check(cudaEventRecord(stop_, streams_[0]));
    check(cudaEventSynchronize(stop_));
    const bool ours = all_[index].library == "ours" || all_[index].library == "swept";
    if (ours && !our_failure().empty()) throw std::runtime_error(our_failure());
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

  Case case_;
  std::vector<Contender> all_;
  int calls_;
  std::vector<cudaStream_t> streams_;
  std::vector<cudaEvent_t> joins_;
  std::vector<std::vector<cudaGraphExec_t>> graphs_;  // by contender and rank
  cudaEvent_t start_, stop_;
};

}  // namespace

std::unique_ptr<Race> make_race(const Request& request) { return std::make_unique<Bench>(request); }

void foresee(const Request&) {}
