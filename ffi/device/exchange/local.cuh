// No exchange: a row's sum is this rank's own.
#pragma once

#include "device/exchange/hooks.cuh"

namespace car {

class Local : public Hooks {
 public:
  static constexpr bool kLoadsFirst = kOneRow;
  using Hooks::Hooks;

  CAR_DEVICE void before(int slot) {
    if constexpr (kLoadsFirst) {
      // Four vectors a thread are for many rows, of which the results are better kept in the cache.
      const Part part = team_.first_part(row(slot));
      own_ = K == 4 && !kExperts ? part.load<true>(p_.x) : load_source(p_, part);
    }
  }

  CAR_DEVICE Words sum(int, const Part& part) { return kLoadsFirst ? own_ : load_source(p_, part); }

 private:
  Words own_;
};

}  // namespace car
