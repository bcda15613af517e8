// What every exchange between ranks starts from.
#pragma once

#include "device/exchange/hooks.cuh"
#include "device/transport/lamport.cuh"

namespace car {

class Linked : public Hooks {
 public:
  CAR_DEVICE Linked(const Params& p, const Team& team) : Hooks(p, team), link_(p) {}

  CAR_DEVICE void begin() { link_.open(link_.load_start()); }
  CAR_DEVICE bool finishes(int slot) const { return exists(slot); }
  CAR_DEVICE void end() { link_.close(); }
  CAR_DEVICE bool failed() const { return link_.failed(); }
  CAR_DEVICE bool rank_has_failed() const { return link_.rank_has_failed(); }

 protected:
  CAR_DEVICE Lamport lamport() { return Lamport(link_); }

  Link link_;
};

}  // namespace car
