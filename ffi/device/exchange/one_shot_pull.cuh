// One-shot by flags and remote reads.
//   1. Stage this rank's row in its own workspace, and signal every rank.
//   2. Wait for every rank's signal, read all W rows and add them in rank order.
#pragma once

#include "device/exchange/linked.cuh"
#include "device/transport/staging.cuh"

namespace car {

class OneShotPull : public Linked {
 public:
  using Linked::Linked;

  CAR_DEVICE int lead() const { return stage(); }

  CAR_DEVICE void before(int slot) {
    const int next = slot + lead();
    if (exists(next)) staging().stage(next, row(next), Staging::kEveryone);
  }

  CAR_DEVICE Words sum(int slot, const Part& part) {
    const Words total = staging().sum(slot, part);
    return lamport().or_poison(total);
  }

 private:
  CAR_DEVICE Staging staging() { return {p_, team_, link_}; }
};

}  // namespace car
