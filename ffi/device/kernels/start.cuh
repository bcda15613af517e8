// Sends a message ahead of its finish.
#pragma once

#include "device/exchange/start_and_finish.cuh"

namespace car {

CAR_DEVICE void start(const Params& p) {
  const Team team(p);
  ptx::wait_for_earlier_kernels();
  if (p.next_is_ours) ptx::let_next_kernel_start();
  Start(p, team).run();
}

}  // namespace car
