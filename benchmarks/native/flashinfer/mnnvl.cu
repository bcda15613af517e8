// FlashInfer's mnnvl kernels, with W unicast stores in place of each multicast one.
//
// Its launchers would compile some eighty kernels, so the launches here repeat theirs, and take the
// shape from its own `adjustGridConfig`.
#include <set>

#include "arena.h"
#include "grid.cuh"

// A constant distance between the ranks' buffers spares the stand-in any load of an address.
constexpr size_t kRankBytes = 49 << 20;

template <int W, class Word>
__device__ __forceinline__ void store_to_every_rank(Word* on_first_rank, Word word) {
#pragma unroll
  for (int rank = 0; rank < W; ++rank) on_first_rank[rank * (kRankBytes / sizeof(Word))] = word;
}

// This includes trtllm.cu's header, whose functions are not inline and would be defined twice.
#define trtllm_allreduce_fusion trtllm_helpers
#include "flashinfer/comm/mnnvl_unicast.cuh"

namespace {

namespace peer = flashinfer::trtllm_mnnvl_allreduce;
using Quant = peer::QuantType;
using T = __nv_bfloat16;
using Params = peer::AllReduceKernelParams<T>;

constexpr int kValuesEach = 8;  // for a thread
constexpr int kMostThreads = 1024;
constexpr int kExchangeThreads = 128;
constexpr int kMostPieces = 4;
constexpr uint32_t kUnwritten = 0x80000000;

int divide_up(int a, int b) { return (a + b - 1) / b; }

// A rank has three buffers that take turns, each with room for `buffer_rows`.
std::vector<Params> make_params(const Case& c, int buffer_rows) {
  const uint32_t buffer_bytes = buffer_rows * c.columns * sizeof(T);
  if (3 * size_t(buffer_bytes) > kRankBytes) throw std::runtime_error("the buffers do not fit");
  char* const first = arena::take(c.world * kRankBytes);
  std::vector<T*> buffers;
  for (int rank = 0; rank < c.world; ++rank) {
    buffers.push_back(reinterpret_cast<T*>(first + rank * kRankBytes));
    arena::fill(buffers.back(), 3 * buffer_bytes, kUnwritten);
  }
  std::vector<Params> all;
  for (const Tensors& t : c.ranks) {
    Params p{};
    p.nRanks = c.world;
    p.rank = all.size();
    p.numTokens = c.rows;
    p.tokenDim = c.columns;
    p.inputPtrs = arena::upload(buffers);
    p.mcastPtr = buffers[0];
    p.localBufferPtr = buffers[p.rank];
    // The buffer in use, the one to clear, their size, and nothing yet to clear or to count.
    p.bufferFlags = arena::upload<uint32_t>({0, 2, buffer_bytes, 0, 0, 0, 0, 0, 0});
    p.shardPtr = reinterpret_cast<T*>(t.x);
    p.residualInPtr = reinterpret_cast<T*>(t.residual);
    p.gammaPtr = reinterpret_cast<T*>(t.weight);
    p.epsilon = kEps;
    p.prenormedPtr = reinterpret_cast<T*>(t.out_residual);
    p.outputScalePtr = reinterpret_cast<float*>(t.scale);
    if (c.pattern == "norm") {
      p.outputPtr = reinterpret_cast<T*>(t.out);
    } else {
      p.quantOutPtr = t.out;
    }
    all.push_back(p);
  }
  return all;
}

Params piece_of(Params p, int first_row, int most_rows) {
  const size_t offset = size_t(first_row) * p.tokenDim;
  p.numTokens = std::min(most_rows, p.numTokens - first_row);
  p.shardPtr += offset;
  p.residualInPtr += offset;
  p.prenormedPtr += offset;
  if (p.outputPtr) p.outputPtr += offset;
  if (p.quantOutPtr) p.quantOutPtr = static_cast<char*>(p.quantOutPtr) + offset;
  return p;
}

int its_cluster(int rows, int columns) {
  return std::get<1>(peer::utils::adjustGridConfig(rows, columns, kValuesEach, true));
}

Grid cluster_a_row(int rows, int columns, int cluster, bool pdl) {
  return {dim3(rows, cluster), columns / kValuesEach / cluster, dim3(1, cluster), pdl};
}

template <Quant kQuant, int W>
void add_one_shot(const Case& c, std::vector<Contender>& found) {
  const auto kernel = peer::oneshotAllreduceFusionKernel<W, T, true, kQuant>;
  std::vector<Params> params;
  for (int cluster : {1, 2, 4, 8}) {
    if (c.columns % (kValuesEach * cluster)) continue;
    for (bool pdl : {false, true}) {
      const Grid grid = cluster_a_row(c.rows, c.columns, cluster, pdl);
      if (pdl && !c.is_small()) continue;
      if (grid.resident_blocks(kernel, W) < grid.count() * (1 + pdl)) continue;
      if (params.empty()) params = make_params(c, c.rows * W);
      const char* note = cluster == its_cluster(c.rows, c.columns) ? " its shape" : "";
      found.push_back({"mnnvl", "one_shot", grid.name() + note, pdl, grid.count(),
                       [=](int rank, cudaStream_t s) { grid.launch(s, kernel, params[rank]); }});
    }
  }
}

// Two-shot is an exchange, in which only the blocks of a row's owner wait, and then a norm.
template <Quant kQuant, int W>
class TwoShot {
 public:
  TwoShot(const Case& c, std::vector<Contender>& found) : case_(c), found_(found) {
    // One rank's norm must be able to start beside the waiting blocks of another's exchange, and a
    // multiprocessor changes its share of shared memory only when it is idle.
    for (Kernel kernel : {exchange(), norm(false), norm(true)}) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, 50));
    }
    for (Kernel kernel : {norm(false), norm(true)}) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 norm_shared_bytes(kMostThreads)));
    }
  }

  void add_all(int multiprocessors) {
    const Case& c = case_;
    int each = 0;
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, exchange(), kExchangeThreads, 0));
    // With this many rows, the ranks that wait for the last one would fill the GPU.
    const int filling_rows = each * multiprocessors / blocks_a_row(c.columns) * W / (W - 1);
    const int pieces = divide_up(c.rows, filling_rows / 2);
    if (pieces > kMostPieces) return;
    const int rows = divide_up(c.rows, pieces);
    const std::vector<Params> params = make_params(c, buffer_rows(rows));
    for (int cluster : std::set{its_cluster(rows, c.columns), its_cluster(rows * W, c.columns)}) {
      add("two_shot", params, rows, cluster, false);
      if (c.is_small()) add("two_shot", params, rows, cluster, true);
    }
    // Pieces cost launches that a GPU of its own would not, so the whole call gets its chance.
    if (pieces > 1 && c.rows < filling_rows) {
      add("two_shot crowded", make_params(c, buffer_rows(c.rows)), c.rows,
          its_cluster(c.rows, c.columns), false);
    }
  }

 private:
  using Kernel = void (*)(Params);

  static Kernel exchange() { return peer::twoshotAllreduceKernel<W, T, false>; }
  static Kernel norm(bool clustered) {
    if (clustered) return peer::rmsNormLamport<T, kQuant, true, 1>;
    return peer::rmsNormLamport<T, kQuant, false, 1>;
  }
  static int norm_shared_bytes(int threads) { return 3 * threads * kValuesEach * sizeof(T); }
  static int blocks_a_row(int columns) {
    return divide_up(columns, kValuesEach * kExchangeThreads);
  }
  static int buffer_rows(int rows) { return 2 * divide_up(rows, W) * W; }

  static void launch(const Params& p, int cluster, bool pdl, cudaStream_t stream) {
    const dim3 blocks(p.numTokens, blocks_a_row(p.tokenDim));
    Grid{blocks, kExchangeThreads, dim3(), pdl, 0, false}.launch(stream, exchange(), p);
    Grid grid = cluster_a_row(p.numTokens, p.tokenDim, cluster, pdl);
    grid.shared_bytes = norm_shared_bytes(grid.threads);
    grid.clustered = cluster > 1;
    grid.launch(stream, norm(grid.clustered), p);
  }

  void add(const char* strategy, const std::vector<Params>& params, int rows, int cluster,
           bool pdl) {
    const Case& c = case_;
    std::string setting = cluster_a_row(rows, c.columns, cluster, pdl).name();
    if (rows < c.rows) setting += " in " + std::to_string(divide_up(c.rows, rows)) + " pieces";
    auto launch_pieces = [=](int rank, cudaStream_t stream) {
      for (int first = 0; first < params[rank].numTokens; first += rows) {
        launch(piece_of(params[rank], first, rows), cluster, pdl, stream);
      }
    };
    found_.push_back(
        {"mnnvl", strategy, setting, pdl, rows * blocks_a_row(c.columns), launch_pieces});
  }

  const Case& case_;
  std::vector<Contender>& found_;
};

template <Quant kQuant, int W>
std::vector<Contender> contenders(const Case& c, int multiprocessors) {
  std::vector<Contender> found;
  if (c.rivals == "any") add_one_shot<kQuant, W>(c, found);
  TwoShot<kQuant, W>(c, found).add_all(multiprocessors);
  return found;
}

template <Quant kQuant>
auto for_world(int world) {
  return world == 2   ? contenders<kQuant, 2>
         : world == 4 ? contenders<kQuant, 4>
                      : contenders<kQuant, 8>;
}

}  // namespace

std::vector<Contender> mnnvl_contenders(const Case& c, int multiprocessors) {
  if (!c.has_fused_peer() || c.columns > kMostThreads * kValuesEach) return {};
  const auto make =
      c.pattern == "norm" ? for_world<Quant::kNone>(c.world) : for_world<Quant::kFP8>(c.world);
  return make(c, multiprocessors);
}
