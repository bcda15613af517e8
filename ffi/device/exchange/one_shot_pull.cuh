// One-shot by flags and remote reads.
//   1. Stage this rank's row in its own workspace, and signal every rank.
//   2. Wait for every rank's signal, read all W rows and add them in rank order.
#pragma once

#include "device/exchange/linked.cuh"
#include "device/transport/staging.cuh"

namespace car {

template <class C>
class OneShotPull : public Linked<C> {
 public:
  using Linked<C>::Linked;

  CAR_DEVICE int lead() const { return this->stage(); }

  CAR_DEVICE void before(int slot) {
    const int next = slot + lead();
    if (this->exists(next)) staging().stage(next, this->row(next), Staging<C>::kEveryone);
  }

  CAR_DEVICE typename C::Words sum(int slot, const Part<C>& part) {
    const typename C::Words total = staging().sum(slot, part);
    return this->lamport().or_poison(total);
  }

 private:
  CAR_DEVICE Staging<C> staging() { return {this->p_, this->team_, this->link_}; }
};

}  // namespace car
