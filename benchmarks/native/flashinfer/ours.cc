// Our kernels, launched as the FFI handler launches them.
#include <algorithm>
#include <memory>

#include "../launches.h"
#include "contender.h"
#include "host/group.h"

namespace {

constexpr uint32_t kWorkspaceBytes = 128 << 20;
constexpr int kMostRanks = 8;

std::unique_ptr<car::Group> group;

car::Call call_of(const Case& c, const std::string& strategy, int rank) {
  const car::Exchange& exchange = car::exchange_named(strategy, false);
  car::Call call{.spec = {.world = c.world, .norm = true},
                 .exchange = &exchange,
                 .elements = int64_t(c.rows) * c.columns,
                 .columns = c.columns};
  car::Params& p = call.params;
  const Tensors& t = c.ranks[rank];
  p.eps = kEps;
  p.x = {t.x};
  p.residual = {c.pattern == "in_place" ? t.out_residual : t.residual};
  p.weight = {t.weight};
  p.out_residual = {t.out_residual};
  if (c.pattern != "fp8") {
    p.out_norm = {t.out};
  } else {
    call.spec.quant = car::Quant::kFp8;
    p.scale = {t.scale};
    p.out_quant = {t.out};
  }
  group->address(p.peers, rank, exchange);
  return call;
}

// FlashInfer's norm in place reads what its last call wrote. So does ours, from two arrays in turn,
// since XLA never gives a result the memory of x.
std::vector<car::Call> chain_of(const Case& c, const std::string& strategy, int rank) {
  car::Call call = call_of(c, strategy, rank);
  if (c.pattern != "in_place") return {call};
  call.params.x = {c.ranks[rank].spare};
  car::Call back = call;
  std::swap(back.params.x, back.params.out_norm);
  return {call, back};
}

}  // namespace

std::string our_failure() { return group->failure(0); }

std::vector<Contender> our_contenders(const Case& c, int multiprocessors, bool sweep) {
  static void* const memory = [] {
    void* base;
    check(cudaMalloc(&base, size_t(kMostRanks) * kWorkspaceBytes));
    return base;
  }();
  car::Limits limits{multiprocessors / c.world, true, false};
  group = std::make_unique<car::Group>(uintptr_t(memory), c.world, kWorkspaceBytes, limits, false);
  for (int rank = 0; rank < c.world; ++rank) group->reset(rank, 0, 1.0);

  std::vector<Contender> found;
  std::vector<car::Launch> planned;
  auto add = [&](const std::string& strategy, std::optional<car::Shape> shape, bool pdl) {
    limits.dependent_launch = pdl;
    const bool chosen = strategy == c.exchange && !shape;
    std::vector<std::vector<car::Launch>> launches(c.world);
    try {
      for (int rank = 0; rank < c.world; ++rank) {
        for (const car::Call& call : chain_of(c, strategy, rank))
          launches[rank].emplace_back(call, limits, shape);
      }
    } catch (const std::invalid_argument&) {
      if (chosen) throw;
      return;  // no kernel has this shape
    }
    const car::runtime::Grid& grid = launches[0][0].grid();
    const std::string setting = shape_in_words(launches[0][0].spec());
    if (shape && std::ranges::count(found, setting, &Contender::setting)) return;
    planned.push_back(launches[0][0]);
    found.push_back({chosen ? "ours" : "swept", strategy, setting, pdl, grid.blocks,
                     [launches, turn = size_t{0}](int rank, cudaStream_t stream) mutable {
                       launches[rank][turn++ % launches[rank].size()].run(stream);
                     }});
  };
  for (const auto& shape : shapes_to_time(sweep)) {
    add(c.exchange, shape, false);
    // A larger call fills the GPU, so a kernel that started early would keep another rank's out.
    if (!shape && (c.world == 1 || (c.exchange == "one_shot" && c.is_small())))
      add(c.exchange, shape, true);
  }
  // This shows whether a loss is the kernel's or the planner's.
  if (c.world > 1 && c.rivals == "any" && !c.is_small()) {
    add(c.exchange == "one_shot" ? "two_shot" : "one_shot", std::nullopt, false);
  }
  load_all(planned);
  return found;
}
