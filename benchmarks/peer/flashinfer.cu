// FlashInfer's kernels with float32 accumulation, from the headers in its wheel.
#include <set>

#include "contender.h"
#include "flashinfer/comm/trtllm_allreduce_fusion.cuh"

namespace {

namespace peer = flashinfer::trtllm_allreduce_fusion;
using Pattern = peer::AllReduceFusionPattern;
using T = __nv_bfloat16;
using Params = peer::AllReduceFusionParams<T>;

constexpr int kMostBlocks = 256;  // that its barrier has flags for

// Its workspace is a table: W buffers, W flag arrays, W Lamport buffers, and a rank's control
// words.
std::vector<void**> make_workspaces(const Case& c) {
  static std::vector<void*> held;
  for (void* memory : held) check(cudaFree(memory));
  held.clear();
  auto upload = [](const auto& values) {
    const size_t bytes = values.size() * sizeof(values[0]);
    check(cudaMalloc(&held.emplace_back(), bytes));
    check(cudaMemcpy(held.back(), values.data(), bytes, cudaMemcpyHostToDevice));
    return held.back();
  };
  const size_t elements = size_t(c.rows) * c.columns;
  const size_t lamport = c.exchange == "one_shot" ? elements * c.world : 8;
  std::vector<void*> table(3 * c.world + 1);
  for (int rank = 0; rank < c.world; ++rank) {
    check(cudaMalloc(&held.emplace_back(), 2 * elements * sizeof(T)));
    table[rank] = held.back();
    table[c.world + rank] = upload(std::vector<int>(kMostBlocks * c.world));
    table[2 * c.world + rank] = upload(std::vector<uint16_t>(3 * lamport, 0x8000));
  }
  std::vector<void**> tables;
  for (int rank = 0; rank < c.world; ++rank) {
    table.back() = upload(std::vector<int>{0, 0, 0, int(lamport * sizeof(T)), 0});
    tables.push_back(static_cast<void**>(upload(table)));
  }
  return tables;
}

std::vector<Params> make_params(const Case& c) {
  std::vector<Params> all;
  for (void** workspace : make_workspaces(c)) {
    const Tensors& t = c.ranks[all.size()];
    Params p{};
    p.nranks = c.world;
    p.rank = all.size();
    p.size = c.rows * c.columns;
    p.hidden_dim = c.columns;
    p.workspace = workspace;
    p.allreduce_in = t.x;
    p.residual_in = t.residual;
    p.residual_out = t.out_residual;
    (c.pattern == "norm" ? p.norm_out : p.quant_out) = t.out;
    p.rms_gamma = t.weight;
    p.rms_eps = kEps;
    p.scale_factor = reinterpret_cast<float*>(t.scale);
    p.use_oneshot = c.exchange == "one_shot";
    all.push_back(p);
  }
  return all;
}

struct Grid {
  int blocks, threads, cluster;
  bool pdl;

  template <class Use>
  void with_config(cudaStream_t stream, Use use) const {
    cudaLaunchAttribute attributes[2] = {};
    attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[0].val.programmaticStreamSerializationAllowed = pdl;
    attributes[1].id = cudaLaunchAttributeClusterDimension;
    attributes[1].val.clusterDim = {unsigned(cluster), 1, 1};
    use(cudaLaunchConfig_t{dim3(blocks), dim3(threads), 0, stream, attributes, 2});
  }

  template <class Kernel, class... Arguments>
  void launch(cudaStream_t stream, Kernel kernel, Arguments... arguments) const {
    with_config(stream, [&](auto c) { check(cudaLaunchKernelEx(&c, kernel, arguments...)); });
  }

  // The kernels have no deadline, so a grid that is not resident on every rank would hang.
  template <class Kernel>
  int resident_blocks(Kernel kernel, int world) const {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, kernel));
    if (threads > attributes.maxThreadsPerBlock || threads % 32) return 0;
    int clusters = 0;
    Grid{cluster, threads, cluster, false}.with_config(
        nullptr, [&](auto c) { check(cudaOccupancyMaxActiveClusters(&clusters, kernel, &c)); });
    // Clusters of several launches do not pack perfectly.
    if (cluster > 1) clusters = clusters * 7 / 8;
    return std::min(clusters / world, kMostBlocks / cluster) * cluster;
  }

  std::string name() const { return std::to_string(cluster) + "x" + std::to_string(threads); }
};

template <Pattern kPattern, int W>
std::vector<Contender> contenders(const Case& c, int our_blocks) {
  const std::vector<Params> params = make_params(c);
  const int row_threads = c.columns / 8;
  std::vector<Contender> found;
  for (int cluster : {1, 2, 4, 8}) {
    if (row_threads % cluster) continue;
    Grid grid{c.rows * cluster, row_threads / cluster, cluster, false};
    if (c.exchange == "one_shot") {
      auto add = [&](auto kernel, bool pdl, const char* note) {
        grid.pdl = pdl;
        if (grid.resident_blocks(kernel, W) < grid.blocks * (1 + pdl)) return;
        found.push_back({"flashinfer", grid.name() + note, pdl, grid.blocks,
                         [=](int rank, cudaStream_t s) { grid.launch(s, kernel, params[rank]); }});
      };
      const auto late = peer::allreduce_fusion_kernel_oneshot_lamport<kPattern, T, W, true, true>;
      const auto early = peer::allreduce_fusion_kernel_oneshot_lamport<kPattern, T, W, true, false>;
      add(late, false, "");
      add(late, true, "");
      add(early, true, " early trigger");
      continue;
    }
    std::array<int, W> begins, counts;
    for (int rank = 0; rank < W; ++rank) {
      begins[rank] = rank * (c.rows / W) + std::min(rank, c.rows % W);
      counts[rank] = c.rows / W + (rank < c.rows % W);
    }
    const auto kernel = peer::allreduce_fusion_kernel_twoshot_sync<kPattern, T, W, true>;
    const int most = std::min(grid.resident_blocks(kernel, W), counts[0] * cluster);
    for (int blocks : std::set{most, std::min(most, our_blocks / cluster * cluster)}) {
      if (!(grid.blocks = blocks)) continue;
      found.push_back({"flashinfer", grid.name(), false, blocks, [=](int rank, cudaStream_t s) {
                         grid.launch(s, kernel, params[rank], begins, counts);
                       }});
    }
  }
  // Its own launcher sizes the grid for a whole GPU, which only a small one-shot call survives
  // here.
  for (bool pdl : {false, true}) {
    if (c.exchange != "one_shot") break;
    found.push_back({"flashinfer", "its launcher", pdl, 0, [=](int rank, cudaStream_t stream) {
                       Params p = params[rank];
                       p.stream = stream;
                       check(peer::allreduce_fusion_kernel_launcher<kPattern, T, W, true>(p, pdl));
                     }});
  }
  return found;
}

template <Pattern kPattern>
auto for_world(int world) {
  return world == 2   ? contenders<kPattern, 2>
         : world == 4 ? contenders<kPattern, 4>
                      : contenders<kPattern, 8>;
}

}  // namespace

std::vector<Contender> flashinfer_contenders(const Case& c, int our_blocks) {
  if (c.exchange == "none" || c.pattern == "nvfp4" ||
      (c.world != 2 && c.world != 4 && c.world != 8))
    return {};
  const auto make = c.pattern == "norm" ? for_world<Pattern::kARResidualRMSNorm>(c.world)
                                        : for_world<Pattern::kARResidualRMSNormFP8Quant>(c.world);
  return make(c, our_blocks);
}
