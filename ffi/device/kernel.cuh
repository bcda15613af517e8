// The kernel: source -> exchange -> epilogue, a row at a time, and its forms for several flat
// arrays and for the backward pass. exchange/hooks.cuh describes the exchange's hooks, and
// instances/ lists what is compiled.
#pragma once

#include "device/stages/backward.cuh"
#include "device/stages/epilogue.cuh"

namespace car {

// The memory is idle during a call of a few rows, and the next product is bound by it. This must
// follow the row's own loads, which would otherwise queue behind it.
CAR_DEVICE void prefetch_next_weight(const Params& p) {
  if (!p.prefetches || ptx::thread() != ptx::threads() - kWarp) return;
  const uint32_t block = ptx::rank_in_launch() * ptx::blocks() + ptx::block();
  ptx::prefetch(p.prefetch.data + block * p.prefetch.block_bytes, p.prefetch.block_bytes);
}

// kResident threads of the kernel fit on one multiprocessor, which caps each one's registers.
template <template <class> class Exchange, class C, int kThreads, int kResident>
CAR_KERNEL(kThreads, kResident / kThreads)
void fused_kernel(const CAR_CONSTANT Params p) {
  Team<C> team(p);
  constexpr bool kLoadsFirst = Exchange<C>::kLoadsFirst, kOpensLate = kLoadsFirst && C::kOneRow;
  if (!kOpensLate) team.open();
  Exchange<C> exchange(p, team);
  // The next product can then take each multiprocessor that the first one leaves.
  if (p.between_products) ptx::let_next_kernel_start();
  ptx::wait_for_earlier_kernels();
  if (p.next_is_ours) ptx::let_next_kernel_start();

  auto visit = [&](int slot) {
    team.start_visit();
    const bool finishes = exchange.finishes(slot);
    Epilogue<C> epilogue(p, team, exchange.row(slot), exchange.residual_row(slot));
    if (!kLoadsFirst && finishes) epilogue.prefetch();
    exchange.before(slot);
    if (kLoadsFirst) epilogue.prefetch();
    if (kOpensLate) team.open();
    if constexpr (ptx::kHopper && C::kOneRow && !C::kNarrow) prefetch_next_weight(p);
    if (finishes) {
      epilogue.prefetch_scale();
      epilogue.run([&](const Part<C>& part) { return exchange.sum(slot, part); },
                   [&] { exchange.release(slot); });
    }
    if (exchange.pads(slot)) epilogue.zero_residual();
    exchange.after(slot);
  };
  exchange.begin();
  if constexpr (C::kOneRow) {
    visit(team.index());
  } else {
    const int end = p.rows + exchange.trail();
    CAR_NO_UNROLL
    for (int slot = team.index() - exchange.lead(); slot < end; slot += team.count()) visit(slot);
  }
  exchange.end();
  const bool tiled =
      (kHas<C, kBlockScales | kRareScales> && p.options.swizzled) || has_rare_tiles<C>(p);
  if (tiled && p.first_row == 0) zero_scale_padding<C>(p);
}

// The rows are those of several flat arrays, and nothing follows their sum.
template <template <class> class Exchange, class C, int kThreads, int kResident>
CAR_KERNEL(kThreads, kResident / kThreads)
void leaves_kernel(const CAR_CONSTANT LeafParams p) {
  Team<C> team(p);
  Exchange<C> exchange(p, team);
  ptx::wait_for_earlier_kernels();
  if (p.next_is_ours) ptx::let_next_kernel_start();

  exchange.begin();
  CAR_NO_UNROLL
  for (int slot = team.index() - exchange.lead(); slot < p.rows; slot += team.count()) {
    team.start_visit();
    exchange.before(slot);
    if (!exchange.finishes(slot)) continue;
    const Part<C> part = team.first_part(exchange.row(slot));
    const typename C::Words sum = exchange.sum(slot, part);
    CAR_UNROLL
    for (int k = 0; k < C::K; ++k) part.store(of_leaf(p, part, &Leaf::out), k, sum[k]);
    exchange.release(slot);
  }
  exchange.end();
}

// The sum is a norm's cotangent, and the epilogue that norm's backward pass.
template <template <class> class Exchange, class C, int kThreads, int kResident>
CAR_KERNEL(kThreads, kResident / kThreads)
void backward_kernel(const CAR_CONSTANT Params p) {
  Team<C> team(p);
  Exchange<C> exchange(p, team);
  ptx::wait_for_earlier_kernels();
  if (p.next_is_ours) ptx::let_next_kernel_start();

  const Totals<C> totals(p, team);
  totals.resume();
  exchange.begin();
  CAR_NO_UNROLL
  for (int slot = team.index() - exchange.lead(); slot < p.rows; slot += team.count()) {
    team.start_visit();
    const bool finishes = exchange.finishes(slot);
    NormBackward<C> backward(p, team, totals, exchange.row(slot));
    if (finishes) backward.prefetch();
    exchange.before(slot);
    if (!finishes) continue;
    backward.run(exchange.sum(slot, backward.part()), [&] { exchange.release(slot); });
  }
  exchange.end();
  totals.store();
}

}  // namespace car
