// One-shot: the lowest latency, and W - 1 times the message on the wire.
//   1. Push this rank's row to every rank, by unicast or by one multicast store.
//   2. Poll for all W rows, and add them in rank order.
//   3. Clear what was read, while the norm's partial sums travel.
// A team with many rows pushes each a stage ahead, so that it waits for the link only once.
#pragma once

#include "device/exchange/linked.cuh"

namespace car {

template <class C>
class OneShot : public Linked<C> {
  using Linked<C>::p_, Linked<C>::team_, Linked<C>::link_, Linked<C>::lamport;
  using Words = typename C::Words;
  static constexpr uint32_t kSenderBytes = Lamport<C>::kSenderBytes;

 public:
  static constexpr bool kLoadsFirst = C::kOneRow;
  using Linked<C>::Linked;

  // The link opens in the first visit, so that its loads and the source's travel together.
  CAR_DEVICE void begin() {}
  CAR_DEVICE int lead() const { return this->stage(); }
  CAR_DEVICE bool finishes(int slot) const { return C::kOneRow || slot >= 0; }

  CAR_DEVICE void before(int slot) {
    if constexpr (C::kOneRow) {
      push(slot, own_);
    } else {
      if constexpr (kReloads) {
        own_ = {};
        const Part<C> part = team_.first_part(this->row(slot));
        if (finishes(slot)) own_ = part.template load<C::kLoadsInputsOnce>(p_.x);
      }
      Words sent;
      if (slot + lead() < p_.rows) push(slot + lead(), sent);
    }
  }

  CAR_DEVICE Words sum(int slot, const Part<C>& part) {
    const uint32_t first = C::kOneRow ? first_ : offset(slot, part);
    if constexpr (C::kWorld == 2 && !kHas<C, kMulticast>) {
      // Two terms have the same sum in either order.
      const uint32_t peer = 1 - link_.rank();
      if (holds()) {
        return rounded_sum<C>(own_, lamport().receive(first + peer * kSenderBytes, part, peer));
      }
    }
    return lamport().sum(first, part, own_, holds());
  }

  CAR_DEVICE void release(int slot) {
    team_.each_part(this->row(slot), [&](const Part<C>& part) {
      lamport().clear_all(offset(slot, part), part, holds());
    });
  }

 private:
  // Reading x again is cheaper than a push to itself, but a loop for any W has no registers for it.
  static constexpr bool kReloads =
      !C::kOneRow && C::kWorld != 0 && !kHas<C, kExpertSum | kExpertGather | kMulticast>;

  // Whether this rank's row is in `own_`. A multicast store comes back to its sender, which must
  // wait for it and clear it.
  CAR_DEVICE bool holds() const { return kReloads || (C::kOneRow && !link_.multicast()); }

  CAR_DEVICE void push(int slot, Words& words) {
    team_.each_part(this->row(slot), [&](const Part<C>& part) {
      const auto start = link_.load_start();
      first_ = ptx::pinned(offset(slot, part));
      words = kReloads ? part.template load<false>(p_.x) : load_source(p_, part);
      link_.open(start);
      lamport().broadcast(first_ + link_.rank() * kSenderBytes, part, words, !holds());
    });
  }

  CAR_DEVICE uint32_t offset(int slot, const Part<C>& part) {
    return slot * link_.world() * p_.peers.row_bytes + lamport().in_rows(part, 0);
  }

  Words own_;
  uint32_t first_;  // the offset of the last part that was pushed
};

}  // namespace car
