// The sum is a norm's cotangent, and the epilogue that norm's backward pass.
#pragma once

#include "device/stages/backward.cuh"

namespace car {

template <class Exchange>
CAR_DEVICE void backward(const Params& p) {
  Team team(p);
  Exchange exchange(p, team);
  ptx::wait_for_earlier_kernels();
  if (p.next_is_ours) ptx::let_next_kernel_start();

  const Totals totals(p, team);
  totals.resume();
  exchange.begin();
  CAR_NO_UNROLL
  for (int slot = team.index() - exchange.lead(); slot < p.rows; slot += team.count()) {
    team.start_visit();
    const bool finishes = exchange.finishes(slot);
    NormBackward backward(p, team, totals, exchange.row(slot));
    if (finishes) backward.prefetch();
    exchange.before(slot);
    if (!finishes) continue;
    backward.run(exchange.sum(slot, backward.part()), [&] { exchange.release(slot); });
  }
  exchange.end();
  totals.store();
}

}  // namespace car
