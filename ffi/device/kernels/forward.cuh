// Source -> exchange -> epilogue, a row at a time. exchange/hooks.cuh describes the exchange's
// hooks.
#pragma once

#include "device/stages/epilogue.cuh"
#include "device/stages/totals.cuh"

namespace car {

// The memory is idle during a call of a few rows, and the next matmul is bound by it. This must
// follow the row's own loads, which would otherwise queue behind it.
CAR_DEVICE void prefetch_next_weight(const Params& p) {
  if (!p.prefetch.block_bytes || ptx::thread() != kThreads - kWarp) return;
  const uint32_t block = rank_in_launch() * ptx::blocks() + ptx::block();
  ptx::prefetch(p.prefetch.data + block * p.prefetch.block_bytes, p.prefetch.block_bytes);
}

// `Ending` is the named epilogue, or the one that is written for a row program.
template <class Exchange, class Ending = Epilogue>
CAR_DEVICE void forward(const Params& p) {
  Team team(p);
  constexpr bool kLoadsFirst = Exchange::kLoadsFirst, kOpensLate = kLoadsFirst && kOneRow;
  if (!kOpensLate) team.open();
  Exchange exchange(p, team);
  // The next matmul can then take each multiprocessor that the first one leaves.
  if (p.between_matmuls) ptx::let_next_kernel_start();
  ptx::wait_for_earlier_kernels();
  if (p.next_is_ours) ptx::let_next_kernel_start();

  auto visit = [&](int slot) {
    team.start_visit();
    const bool finishes = exchange.finishes(slot);
    Ending epilogue(p, team, exchange.row(slot), exchange.residual_row(slot));
    if (!kLoadsFirst && finishes) epilogue.prefetch();
    exchange.before(slot);
    if (kLoadsFirst) epilogue.prefetch();
    if (kOpensLate) team.open();
    if constexpr (ptx::kHopper && kSpec.prefetches) prefetch_next_weight(p);
    if (finishes) {
      epilogue.prefetch_scale();
      epilogue.run([&](const Part& part) { return exchange.sum(slot, part); },
                   [&] { exchange.release(slot); }, exchange);
    }
    if (exchange.pads(slot)) epilogue.zero_residual();
    exchange.after(slot);
  };
  if constexpr (kSpec.totals > 0) Totals(p, team).resume();
  exchange.begin();
  if constexpr (kOneRow) {
    visit(team.index());
  } else {
    const int end = p.rows + exchange.trail();
    CAR_NO_UNROLL
    for (int slot = team.index() - exchange.lead(); slot < end; slot += team.count()) visit(slot);
  }
  exchange.end();
  if constexpr (kSpec.totals > 0) Totals(p, team).store();
  if ((kSpec.swizzled || kRareTiles) && p.first_row == 0) zero_scale_padding(p);
}

}  // namespace car
