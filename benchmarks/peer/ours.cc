// Our kernels, launched as the FFI handler launches them.
#include <memory>

#include "contender.h"
#include "host/group.h"

namespace {

constexpr uint32_t kWorkspaceBytes = 128 << 20;
constexpr int kMostRanks = 8;

std::unique_ptr<car::Group> group;

car::Call call_of(const Case& c, int rank) {
  const car::Exchange& exchange = car::exchange_named(c.exchange, false);
  car::Call call{
      .exchange = &exchange, .elements = int64_t(c.rows) * c.columns, .columns = c.columns};
  car::Params& p = call.params;
  const Tensors& t = c.ranks[rank];
  p.options.norm = true;
  p.options.eps = kEps;
  p.x = {t.x};
  p.residual = {t.residual};
  p.weight = {t.weight};
  p.out_residual = {t.out_residual};
  if (c.pattern == "norm") {
    p.out_norm = {t.out};
  } else {
    p.options.quant = c.pattern == "fp8" ? car::Quant::kFp8 : car::Quant::kNvFp4;
    p.scale = {t.scale};
    p.out_quant = {t.out};
  }
  if (c.pattern == "nvfp4") {
    p.full_options.quant_block = 16;
    p.out_scales = {t.out_scales};
  }
  group->address(p.peers, rank, exchange);
  return call;
}

}  // namespace

std::string our_failure() { return group->failure(0); }

std::vector<Contender> our_contenders(const Case& c, int multiprocessors, bool sweep) {
  static void* const memory = [] {
    void* base;
    check(cudaMalloc(&base, size_t(kMostRanks) * kWorkspaceBytes));
    car::runtime::load(car::all_kernels());
    return base;
  }();
  car::Limits limits{multiprocessors / c.world, true, false};
  group = std::make_unique<car::Group>(uintptr_t(memory), c.world, kWorkspaceBytes, limits, false);
  for (int rank = 0; rank < c.world; ++rank) group->reset(rank, 0, 1.0);

  std::vector<std::optional<car::Shape>> shapes = {std::nullopt};
  const bool two_shot = c.exchange == "two_shot";
  for (int vectors : {1, 2, 4}) {
    for (int cluster : {1, 2, 4, 8}) {
      if (sweep) shapes.push_back(car::Shape{vectors, cluster});
    }
  }
  std::vector<Contender> found;
  for (const auto& shape : shapes) {
    // Two-shot fills the GPU, so a kernel that started early would keep another rank's out.
    for (bool pdl : {false, true}) {
      if (pdl && two_shot) continue;
      limits.dependent_launch = pdl;
      std::vector<car::Launch> launches;
      try {
        for (int rank = 0; rank < c.world; ++rank)
          launches.emplace_back(call_of(c, rank), limits, shape);
      } catch (const std::invalid_argument&) {
        continue;  // no kernel has this shape
      }
      const car::runtime::Grid& grid = launches[0].grid();
      std::string setting = std::to_string(grid.cluster) + "x" + std::to_string(grid.threads);
      if (shape) setting += "x" + std::to_string(shape->vectors);
      found.push_back({shape ? "swept" : "ours", setting, pdl, grid.blocks,
                       [launches](int rank, cudaStream_t stream) { launches[rank].run(stream); }});
    }
  }
  return found;
}
