// The rows are those of several flat arrays, and nothing follows their sum.
#pragma once

#include "device/stages/sources.cuh"

namespace car {

template <class Exchange>
CAR_DEVICE void leaves(const LeafParams& p) {
  Team team(p);
  Exchange exchange(p, team);
  ptx::wait_for_earlier_kernels();
  if (p.next_is_ours) ptx::let_next_kernel_start();

  exchange.begin();
  CAR_NO_UNROLL
  for (int slot = team.index() - exchange.lead(); slot < p.rows; slot += team.count()) {
    team.start_visit();
    exchange.before(slot);
    if (!exchange.finishes(slot)) continue;
    const Part part = team.first_part(exchange.row(slot));
    const Words sum = exchange.sum(slot, part);
    CAR_UNROLL
    for (int k = 0; k < K; ++k) part.store(of_leaf(p, part, &Leaf::out), k, sum[k]);
    exchange.release(slot);
  }
  exchange.end();
}

}  // namespace car
