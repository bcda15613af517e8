// Two-shot: 2 (W - 1) / W times the message on the wire.
//   1. Scatter each part of a row to its owner.
//   2. The owner adds the W parts, rounds once, and pushes the sum to every rank.
//   3. Every rank polls for the sum and runs the epilogue.
// A team runs the three stages on different rows in each visit, so links and memory work at once
// and a row is cleared while it is still in the cache. A thread only ever waits for the same thread
// of other ranks.
#pragma once

#include "device/exchange/linked.cuh"
#include "device/exchange/reduce_scatter.cuh"

namespace car {

template <class Reducer>
class TwoShotBy : public Linked {
 public:
  using Linked::Linked;

  CAR_DEVICE void begin() {
    if constexpr (!Reducer::kOpensLink) Linked::begin();
  }
  CAR_DEVICE int lead() const { return 2 * stage(); }

  CAR_DEVICE void before(int slot) {
    const Reducer reducer{p_, team_, link_};
    const int scattered = slot + lead(), reduced = slot + stage();
    if (exists(scattered)) reducer.scatter(scattered, row(scattered));
    if (!exists(reduced)) return;
    team_.each_part(row(reduced), [&](const Part& part) {
      if (reducer.owner(reduced, part) != link_.rank()) return;
      reducer.reduce(reduced, part, [&](const Words& total) {
        lamport().broadcast(offset(reduced, part), part, total, true);
      });
    });
  }

  CAR_DEVICE Words sum(int slot, const Part& part) {
    return lamport().receive(offset(slot, part), part, Reducer{p_, team_, link_}.owner(slot, part));
  }

  CAR_DEVICE void release(int slot) {
    team_.each_part(row(slot),
                    [&](const Part& part) { lamport().clear(offset(slot, part), part); });
  }

 private:
  CAR_DEVICE uint32_t offset(int slot, const Part& part) const {
    return p_.peers.area_bytes + slot * kSpec.row_bytes + Lamport::in_row(part);
  }
};

using TwoShot = TwoShotBy<PushToOwner>;
using SwitchTwoShot = TwoShotBy<SumInSwitch>;

}  // namespace car
