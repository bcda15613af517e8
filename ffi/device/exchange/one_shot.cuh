// One-shot: the lowest latency, and W - 1 times the message on the wire.
//   1. Push this rank's row to every rank, by unicast or by one multicast store.
//   2. Poll for all W rows, and add them in rank order.
//   3. Clear what was read, while the norm's partial sums travel.
#pragma once

#include "device/exchange/linked.cuh"

namespace car {

template <class C>
class OneShot : public Linked<C> {
  using Linked<C>::p_, Linked<C>::team_, Linked<C>::link_, Linked<C>::lamport;
  using Words = typename C::Words;
  static constexpr uint32_t kSenderBytes = Lamport<C>::kSenderBytes;

 public:
  static constexpr bool kLoadsFirst = true;
  using Linked<C>::Linked;

  // The link opens in the first visit, so that its loads and the source's travel together.
  CAR_DEVICE void begin() {}
  CAR_DEVICE bool finishes(int) const { return true; }

  CAR_DEVICE void before(int slot) {
    team_.each_part(this->row(slot), [&](const Part<C>& part) {
      const auto start = link_.load_start();
      first_ = ptx::pinned(offset(slot, part));
      own_ = load_source(p_, part);
      link_.open(start);
      lamport().broadcast(first_ + link_.rank() * kSenderBytes, part, own_, !holds());
    });
  }

  CAR_DEVICE Words sum(int slot, const Part<C>& part) {
    if constexpr (C::kWorld == 2 && !kHas<C, kMulticast>) {
      // Two terms have the same sum in either order.
      const uint32_t peer = 1 - link_.rank();
      return rounded_sum<C>(own_, lamport().receive(first_ + peer * kSenderBytes, part, peer));
    }
    const uint32_t first = C::kGeneral ? offset(slot, part) : first_;
    return lamport().sum(first, part, own_, holds());
  }

  CAR_DEVICE void release(int slot) {
    team_.each_part(this->row(slot), [&](const Part<C>& part) {
      lamport().clear_all(offset(slot, part), part, holds());
    });
  }

 private:
  // Whether this rank's row stays in registers. A loop for any W has none to spare, and a multicast
  // store comes back to its sender, which must wait for it and clear it.
  CAR_DEVICE bool holds() const { return (C::kOneRow || C::kWorld != 0) && !link_.multicast(); }

  CAR_DEVICE uint32_t offset(int slot, const Part<C>& part) {
    return slot * link_.world() * p_.peers.row_bytes + lamport().in_rows(part, 0);
  }

  // The last part that was sent, and its offset.
  Words own_;
  uint32_t first_;
};

}  // namespace car
