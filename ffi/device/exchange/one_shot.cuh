// One-shot: the lowest latency, and W - 1 times the message on the wire.
//   1. Push this rank's row to every rank, by unicast or by one multicast store.
//   2. Poll for all W rows, and add them in rank order.
//   3. Clear what was read, while the norm's partial sums travel.
// A team with many rows pushes each a stage ahead, so that it waits for the link only once.
#pragma once

#include "device/exchange/linked.cuh"

namespace car {

class OneShot : public Linked {
  static constexpr uint32_t kSenderBytes = Lamport::kSenderBytes;

 public:
  static constexpr bool kLoadsFirst = kOneRow;
  using Linked::Linked;

  // The link opens in the first visit, so that its loads and the source's travel together.
  CAR_DEVICE void begin() {}
  CAR_DEVICE int lead() const { return stage(); }
  CAR_DEVICE bool finishes(int slot) const { return kOneRow || slot >= 0; }

  CAR_DEVICE void before(int slot) {
    if constexpr (kOneRow) {
      push(slot, own_);
    } else {
      if constexpr (kReloads) {
        own_ = {};
        const Part part = team_.first_part(row(slot));
        if (finishes(slot)) own_ = part.load<kLoadsInputsOnce>(p_.x);
      }
      Words sent;
      if (slot + lead() < p_.rows) push(slot + lead(), sent);
    }
  }

  CAR_DEVICE Words sum(int slot, const Part& part) {
    const uint32_t first = kOneRow ? first_ : offset(slot, part);
    if constexpr (kWorld == 2 && !kSpec.multicast) {
      // Two terms have the same sum in either order.
      const uint32_t peer = 1 - link_.rank();
      if (holds()) {
        return rounded_sum(own_, lamport().receive(first + peer * kSenderBytes, part, peer));
      }
    }
    return lamport().sum(first, part, own_, holds());
  }

  CAR_DEVICE void release(int slot) {
    team_.each_part(row(slot), [&](const Part& part) {
      lamport().clear_all(offset(slot, part), part, holds());
    });
  }

 private:
  // Reading x again is cheaper than a push to itself, but more ranks leave no registers for it.
  static constexpr bool kReloads = kMayFitCache && !kSpec.multicast;

  // Whether this rank's row is in `own_`. A multicast store comes back to its sender, which must
  // wait for it and clear it.
  CAR_DEVICE bool holds() const { return kReloads || (kOneRow && !kSpec.multicast); }

  CAR_DEVICE void push(int slot, Words& words) {
    team_.each_part(row(slot), [&](const Part& part) {
      const auto start = link_.load_start();
      first_ = ptx::pinned(offset(slot, part));
      words = kReloads ? part.load<false>(p_.x) : load_source(p_, part);
      link_.open(start);
      lamport().broadcast(first_ + link_.rank() * kSenderBytes, part, words, !holds());
    });
  }

  CAR_DEVICE uint32_t offset(int slot, const Part& part) {
    return slot * kWorld * kSpec.row_bytes + lamport().in_rows(part, 0);
  }

  Words own_;
  uint32_t first_;  // the offset of the last part that was pushed
};

}  // namespace car
