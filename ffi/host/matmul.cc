#include "host/matmul.h"

#include <stdexcept>

namespace car {

namespace {

// The box of a weight that a warp takes at a time, and the warps of a block.
struct MatmulShape {
  int depth, columns, warps;
};

// These are tuned on Hopper. They change the order of a sum, and never depend on the rows.

// A warp that takes fewer boxes than this gains less than its cluster's sum costs.
constexpr int kFewestTurns = 2;
// Wide boxes read the memory faster, but need larger clusters to fill the GPU. They win from this
// many columns, and from fewer where the weights are loaded ahead.
constexpr int kWideColumns = 8192, kWideColumnsAhead = 2049;
// From this depth, a first matmul is faster in fewer and deeper boxes.
constexpr int kDeep = 1025;

int clusters_of(const Matmul& matmul, const MatmulShape& shape) {
  int clusters = 0;
  for (const auto& weight : matmul.weights) clusters += ceil_div(weight.columns, shape.columns);
  return clusters;
}

MatmulShape choose_shape(const Matmul& matmul, int multiprocessors, bool follows_exchange) {
  const MatmulShape wide{32, 128, 4};
  const MatmulShape deep{64, 64, 4};
  const int clusters = clusters_of(matmul, deep);
  // A transposed weight's cache lines run along its depth.
  if (matmul.transposed) return clusters > multiprocessors ? wide : deep;
  if (clusters * deep.columns >= (follows_exchange ? kWideColumnsAhead : kWideColumns)) return wide;
  return !follows_exchange && matmul.depth >= kDeep ? deep : MatmulShape{32, 64, 8};
}

// The largest that gives each block a multiprocessor. Above two, some of those are left over.
int choose_cluster(const Matmul& matmul, const MatmulShape& shape, int multiprocessors) {
  int cluster = kMaxCluster;
  for (; cluster > 1; cluster /= 2) {
    const int room = cluster > 2 ? multiprocessors * 7 / 8 : multiprocessors;
    const bool busy = matmul.depth >= kFewestTurns * cluster * shape.warps * shape.depth;
    if (busy && clusters_of(matmul, shape) * cluster <= room) break;
  }
  return cluster;
}

}  // namespace

MatmulLaunch::MatmulLaunch(const Matmul& matmul, Dtype dtype, const Limits& limits,
                           bool follows_exchange)
    : matmul_(matmul) {
  if (matmul.weights.empty()) return;
  const int multiprocessors = limits.matmul_multiprocessors;
  if (!multiprocessors) {
    throw std::invalid_argument("this GPU has no kernels for matmuls; recompile the program on it");
  }
  const MatmulShape shape = choose_shape(matmul, multiprocessors, follows_exchange);
  const int cluster = choose_cluster(matmul, shape, multiprocessors);
  const int threads = shape.warps * kWarp;
  kernel_ = {.skeleton = "matmul",
             .spec = {.dtype = dtype,
                      .vectors = 1,
                      .threads = threads,
                      .cluster = cluster,
                      .resident = threads,
                      .world = 1,
                      .box_rows = round_up(matmul.rows, kRowsAtOnce),
                      .box_depth = shape.depth,
                      .box_columns = shape.columns,
                      .transposed = matmul.transposed,
                      .follows_exchange = follows_exchange}};
  params_ = {.rows = uint32_t(matmul.rows),
             .depth = uint32_t(matmul.depth),
             .next_is_ours = limits.dependent_launch};
  uint32_t clusters = 0;
  for (size_t i = 0; i < matmul.weights.size(); ++i) {
    params_.weights[i].columns = matmul.weights[i].columns;
    params_.weights[i].end = clusters += ceil_div(matmul.weights[i].columns, shape.columns);
  }
  // The first matmul waits for all earlier work, which may write the weights of both.
  grid_ = {.blocks = int(clusters) * cluster,
           .ranks = 1,
           .dependent_launch = limits.dependent_launch && follows_exchange,
           .beside_matmul = true};
}

void MatmulLaunch::run(void* stream) const {
  for (int copy = 0; kernel_ && copy < matmul_.copies; ++copy) {
    auto at = [&](const Tensor& t) { return t.data + copy * t.rank_stride; };
    MatmulParams p = params_;
    p.next_is_ours &= !kernel_->spec.follows_exchange || copy + 1 < matmul_.copies;
    p.input = at(matmul_.input);
    for (size_t i = 0; i < matmul_.weights.size(); ++i) {
      p.weights[i].values = at(matmul_.weights[i].values);
      p.weights[i].out = at(matmul_.weights[i].out);
    }
    runtime::launch(kernels::function(*kernel_), kernel_->spec, grid_, &p, stream);
  }
}

}  // namespace car
