// What every exchange between ranks starts from.
#pragma once

#include "device/exchange/hooks.cuh"
#include "device/transport/lamport.cuh"

namespace car {

template <class C>
class Linked : public Hooks<C> {
 public:
  CAR_DEVICE Linked(const Params& p, const Team<C>& team) : Hooks<C>(p, team), link_(p) {}

  CAR_DEVICE void begin() { link_.open(link_.load_start()); }
  CAR_DEVICE bool finishes(int slot) const { return this->exists(slot); }
  CAR_DEVICE void end() { link_.close(); }

 protected:
  CAR_DEVICE Lamport<C> lamport() { return Lamport<C>(link_); }

  Link<C> link_;
};

}  // namespace car
