// Two-shot: 2 (W - 1) / W times the message on the wire.
//   1. Scatter each part of a row to its owner.
//   2. The owner adds the W parts, rounds once, and pushes the sum to every rank.
//   3. Every rank polls for the sum and runs the epilogue.
// A team runs the three stages on different rows in each visit, so links and memory work at once
// and a row is cleared while it is still in the cache. A thread only ever waits for the same thread
// of other ranks. In a lean kernel the owner keeps its own copy of the sum in shared memory.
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
    Words fresh{};
    if (exists(reduced)) {
      team_.each_part(row(reduced), [&](const Part& part) {
        if (reducer.owner(reduced, part) != link_.rank()) return;
        reducer.reduce(reduced, part, [&](const Words& total) {
          lamport().broadcast(offset(reduced, part), part, fresh = total, !kHolds);
        });
      });
    }
    if constexpr (kHolds) pass_on(slot, reduced, fresh);
  }

  CAR_DEVICE Words sum(int slot, const Part& part) {
    if (holds(slot, part)) return lamport().or_poison(own_);
    return lamport().receive(offset(slot, part), part, Reducer{p_, team_, link_}.owner(slot, part));
  }

  CAR_DEVICE void release(int slot) {
    team_.each_part(row(slot), [&](const Part& part) {
      if (!holds(slot, part)) lamport().clear(offset(slot, part), part);
    });
  }

 private:
  static constexpr bool kHolds = kSpec.holds_sums();

  struct alignas(kWordBytes) Held {
    Word word;
  };

  CAR_DEVICE bool holds(int slot, const Part& part) {
    return kHolds && Reducer{p_, team_, link_}.owner(slot, part) == link_.rank();
  }

  // Takes this visit's sum before that of two visits ahead takes its place.
  CAR_DEVICE void pass_on(int slot, int reduced, const Words& fresh) {
    const Part part = team_.first_part(0);
    const bool takes = exists(slot) && holds(slot, part),
               puts = exists(reduced) && holds(reduced, part);
    turn_ ^= 1;
    CAR_UNROLL
    for (int k = 0; k < K; ++k) {
      own_[k] = takes ? held(turn_, k).word : Word{};
      if (puts) held(turn_ ^ (stage() == team_.count()), k).word = sealed(fresh[k]);
    }
  }

  // A thread has a place for even visits and one for odd ones, which no other thread touches.
  CAR_DEVICE static Held& held(uint32_t turn, int k) {
    return reinterpret_cast<Held*>(
        ptx::dynamic_block_memory())[(turn * K + k) * kThreads + ptx::thread()];
  }

  CAR_DEVICE uint32_t offset(int slot, const Part& part) const {
    return p_.peers.area_bytes + slot * kSpec.row_bytes + Lamport::in_row(part);
  }

  Words own_{};
  uint32_t turn_ = 0;
};

using TwoShot = TwoShotBy<PushToOwner>;
using SwitchTwoShot = TwoShotBy<SumInSwitch>;

}  // namespace car
