// One-shot: the lowest latency, and W - 1 times the message on the wire.
//   1. Push this rank's row to every rank, by unicast or by one multicast store.
//   2. Poll for all W rows, and add them in rank order.
//   3. Clear what was read, while the norm's partial sums travel.
#pragma once

#include "exchange/linked.cuh"

namespace car {

template <class C>
class OneShot : public Linked<C> {
  using Linked<C>::p_, Linked<C>::team_, Linked<C>::link_, Linked<C>::lamport;

 public:
  static constexpr ExchangeKind kKind = ExchangeKind::kOneShot;
  using Linked<C>::Linked;

  // The link opens after the first load of x is issued, so that the two travel together.
  CAR_DEVICE void begin() {}
  CAR_DEVICE bool finishes(int) const { return true; }

  CAR_DEVICE typename C::Words sum(int slot, const Part<C>& part) {
    uint32_t first;
    const typename C::Words words = load_source(p_, part, [&] {
      first = ptx::pinned(offset(slot, part));
      link_.open();
    });
    lamport().broadcast(first + link_.rank() * Lamport<C>::kSenderBytes, part, words, !kHolds);
    return lamport().sum(first, part, kHolds ? &words : nullptr);
  }

  CAR_DEVICE void release(int slot) {
    team_.each_part(this->row(slot), [&](const Part<C>& part) {
      lamport().clear_all(offset(slot, part), part, kHolds);
    });
  }

 private:
  // A multicast store comes back to its sender, so a kernel that may use one holds nothing back.
  // Nor does a loop for any W, which has no registers to spare.
  static constexpr bool kHolds = !C::kHasRare && (C::kOneRow || C::kWorld != 0);

  CAR_DEVICE uint32_t offset(int slot, const Part<C>& part) {
    return slot * link_.world() * p_.peers.row_bytes + lamport().in_rows(part, 0);
  }
};

}  // namespace car
