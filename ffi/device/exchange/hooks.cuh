// The hooks that every exchange fills in. It must add `sum(slot, part)`.
//
// A launch covers `rows` slots, and team t visits the slots t, t + teams, ... in order. For each it
// calls `before`, then, if it `finishes` that slot, `sum` for each part and `release`, then
// `after`. An exchange that pipelines stages asks for extra visits with `lead` and `trail`, at
// slots out of range.
#pragma once

#include "device/stages/sources.cuh"
#include "device/team.cuh"

namespace car {

class Hooks {
 public:
  // Whether `before` loads the slot's own row. Nothing that can wait is then done ahead of it.
  static constexpr bool kLoadsFirst = false;

  CAR_DEVICE Hooks(const Params& p, const Team& team) : p_(p), team_(team) {}

  CAR_DEVICE void begin() {}
  CAR_DEVICE int lead() const { return 0; }
  CAR_DEVICE int trail() const { return 0; }
  CAR_DEVICE bool finishes(int) const { return true; }
  CAR_DEVICE bool pads(int) const { return false; }
  CAR_DEVICE uint32_t row(int slot) const { return p_.first_row + slot; }
  CAR_DEVICE uint32_t residual_row(int slot) const { return row(slot); }
  CAR_DEVICE void before(int) {}
  CAR_DEVICE void release(int) {}
  CAR_DEVICE void after(int) {}
  CAR_DEVICE void end() {}
  // Whether this warp's wait has given up, and whether any has that the rank knows of.
  CAR_DEVICE bool failed() const { return false; }
  CAR_DEVICE bool rank_has_failed() const { return false; }

 protected:
  CAR_DEVICE bool exists(int slot) const { return slot >= 0 && slot < p_.rows; }
  // Each stage of a pipeline runs two visits ahead of the next, which hides an owner's longer
  // visit. Teams with one row each have nothing to hide it behind.
  CAR_DEVICE int stage() const { return team_.count() << (p_.rows > team_.count()); }

  const Params& p_;
  const Team& team_;
};

}  // namespace car
