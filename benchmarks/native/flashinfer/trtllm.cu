// FlashInfer's trtllm kernels, from the headers in its wheel.
#include <set>

#include "arena.h"
#include "flashinfer/comm/trtllm_allreduce_fusion.cuh"
#include "grid.cuh"

namespace {

namespace peer = flashinfer::trtllm_allreduce_fusion;
using Pattern = peer::AllReduceFusionPattern;
using T = __nv_bfloat16;
using Params = peer::AllReduceFusionParams<T>;

constexpr int kMostBlocks = 256;     // that its barrier has flags for
constexpr bool kFloat32Sum = false;  // its default
constexpr uint32_t kUnwritten = 0x80008000;

// Its workspace is a table: W buffers, W flag arrays, W Lamport buffers, and a rank's control
// words.
std::vector<void**> make_workspaces(const Case& c, bool one_shot) {
  const size_t bytes = size_t(c.rows) * c.columns * sizeof(T);
  const size_t lamport_bytes = one_shot ? bytes * c.world : 16;
  std::vector<void*> table(3 * c.world + 1);
  for (int rank = 0; rank < c.world; ++rank) {
    table[rank] = arena::take(2 * bytes);
    table[c.world + rank] = arena::filled(kMostBlocks * c.world * sizeof(int), 0);
    table[2 * c.world + rank] = arena::filled(3 * lamport_bytes, kUnwritten);
  }
  std::vector<void**> tables;
  for (int rank = 0; rank < c.world; ++rank) {
    table.back() = arena::upload<int>({0, 0, 0, int(lamport_bytes), 0});
    tables.push_back(arena::upload(table));
  }
  return tables;
}

std::vector<Params> make_params(const Case& c, bool one_shot) {
  std::vector<Params> all;
  for (void** workspace : make_workspaces(c, one_shot)) {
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
    p.use_oneshot = one_shot;
    all.push_back(p);
  }
  return all;
}

// A cluster for each of `rows`, or as many as stay resident, which then loop over the rows.
template <class Kernel>
Grid fitted_grid(const Case& c, Kernel kernel, int rows, int cluster, bool pdl) {
  const int row_threads = c.columns / 8;
  Grid grid{dim3(0), row_threads / cluster, dim3(cluster), pdl};
  if (row_threads % (32 * cluster)) return grid;
  const int resident = std::min(grid.resident_blocks(kernel, c.world), kMostBlocks);
  grid.blocks.x = std::min(rows, resident / (1 + pdl) / cluster) * cluster;
  return grid;
}

template <Pattern kPattern, int W>
void add_one_shot(const Case& c, std::vector<Contender>& found) {
  const std::vector<Params> params = make_params(c, true);
  const auto late =
      peer::allreduce_fusion_kernel_oneshot_lamport<kPattern, T, W, kFloat32Sum, true>;
  const auto early =
      peer::allreduce_fusion_kernel_oneshot_lamport<kPattern, T, W, kFloat32Sum, false>;
  for (int cluster : {1, 2, 4, 8}) {
    auto add = [&](auto kernel, bool pdl, const char* note) {
      const Grid grid = fitted_grid(c, kernel, c.rows, cluster, pdl);
      if (grid.count() < (pdl ? c.rows * cluster : 1)) return;
      found.push_back({"trtllm", "one_shot", grid.name() + note, pdl, grid.count(),
                       [=](int rank, cudaStream_t s) { grid.launch(s, kernel, params[rank]); }});
    };
    add(late, false, "");
    if (!c.is_small()) continue;
    add(late, true, "");
    add(early, true, " early trigger");
  }
  if (!c.is_small()) return;
  for (bool pdl : {false, true}) {
    auto launch = [=](int rank, cudaStream_t stream) {
      Params p = params[rank];
      p.stream = stream;
      check(peer::allreduce_fusion_kernel_launcher<kPattern, T, W, kFloat32Sum>(p, pdl));
    };
    found.push_back({"trtllm", "one_shot", "its launcher", pdl, 0, launch});
  }
}

template <Pattern kPattern, int W>
void add_two_shot(const Case& c, int our_blocks, std::vector<Contender>& found) {
  const std::vector<Params> params = make_params(c, false);
  const auto kernel = peer::allreduce_fusion_kernel_twoshot_sync<kPattern, T, W, kFloat32Sum>;
  std::array<int, W> begins, counts;
  for (int rank = 0; rank < W; ++rank) {
    begins[rank] = rank * (c.rows / W) + std::min(rank, c.rows % W);
    counts[rank] = c.rows / W + (rank < c.rows % W);
  }
  for (int cluster : {1, 2, 4, 8}) {
    Grid grid = fitted_grid(c, kernel, counts[0], cluster, false);
    const int most = grid.count();
    for (int blocks : std::set{most, std::min(most, our_blocks / cluster * cluster)}) {
      if (!(grid.blocks.x = blocks)) continue;
      auto launch = [=](int rank, cudaStream_t stream) {
        grid.launch(stream, kernel, params[rank], begins, counts);
      };
      found.push_back({"trtllm", "two_shot", grid.name(), false, blocks, launch});
    }
  }
}

template <Pattern kPattern, int W>
std::vector<Contender> contenders(const Case& c, int our_blocks) {
  std::vector<Contender> found;
  if (c.rivals == "any") add_one_shot<kPattern, W>(c, found);
  // FlashInfer refuses two-shot for fewer rows.
  if (c.rows > W) add_two_shot<kPattern, W>(c, our_blocks, found);
  return found;
}

template <Pattern kPattern>
auto for_world(int world) {
  return world == 2   ? contenders<kPattern, 2>
         : world == 4 ? contenders<kPattern, 4>
                      : contenders<kPattern, 8>;
}

}  // namespace

std::vector<Contender> trtllm_contenders(const Case& c, int our_blocks) {
  if (!c.has_fused_peer()) return {};
  const auto make = c.pattern == "norm" ? for_world<Pattern::kARResidualRMSNorm>(c.world)
                                        : for_world<Pattern::kARResidualRMSNormFP8Quant>(c.world);
  return make(c, our_blocks);
}
