// The first half of a two-shot exchange, in which each part of a slot is summed by its owner.
//
// Every rank calls `scatter` for every slot. Later each part's owner calls `reduce` for it.
#pragma once

#include "device/transport/lamport.cuh"
#include "device/transport/staging.cuh"

namespace car {

// Ranks push their parts to the owner's Lamport buffer. Of W slots in a row, a rank owns one part
// at each place, so the W senders' copies of it take the room of those slots.
//
// Slot s is rank s % W's. A lean kernel, whose source is aligned rows of x, does three things more.
// It opens the link as it first scatters, so that the loads for that and for x travel together. An
// owner reads its own part from x. And where the host asks, each warp's part has the next owner.
struct PushToOwner {
  static constexpr bool kLean = kSpec.lean;
  static constexpr bool kOpensLink = kLean;
  const Params& p;
  const Team& team;
  Link& link;

  CAR_DEVICE uint32_t owner(int slot, const Part& part) const {
    const uint32_t warp = kLean && p.owners_by_warp ? part.first / (kWarp * K) : 0;
    return (slot + warp) % kWorld;
  }

  CAR_DEVICE void scatter(int slot, uint32_t row) const {
    team.each_part(row, [&](const Part& part) {
      const uint32_t to = owner(slot, part);
      const bool sends = !kLean || to != link.rank();
      Link::Start start{};
      Words words{};
      if constexpr (kLean) start = link.load_start();
      if (sends) words = load_source(p, part);
      if constexpr (kLean) link.open(start);
      if (sends) Lamport(link).send(to, offset(slot, to, part, link.rank()), part, words);
    });
  }

  // `use(sum)` runs before the clearing, which is in no hurry.
  template <class Use>
  CAR_DEVICE void reduce(int slot, const Part& part, Use use) const {
    const Lamport lamport(link);
    const uint32_t first = offset(slot, link.rank(), part, 0);
    use(kLean ? lamport.sum(first, part, part.at(p.x, 0), true) : lamport.sum(first, part));
    lamport.clear_all(first, part, kLean);
  }

  CAR_DEVICE uint32_t offset(uint32_t slot, uint32_t owner, const Part& part,
                             uint32_t sender) const {
    const uint32_t first_slot = slot - (kLean ? slot % kWorld : owner);
    return first_slot * kSpec.row_bytes + Lamport(link).in_rows(part, sender);
  }
};

// Ranks stage their rows, and the owner has the switch add them.
struct SumInSwitch {
  static constexpr bool kOpensLink = false;
  const Params& p;
  const Team& team;
  Link& link;

  CAR_DEVICE uint32_t owner(int slot, const Part&) const { return slot % kWorld; }

  CAR_DEVICE void scatter(int slot, uint32_t row) const {
    Staging(p, team, link).stage(slot, row, slot % kWorld);
  }

  template <class Use>
  CAR_DEVICE void reduce(int slot, const Part& part, Use use) const {
    use(Staging(p, team, link).sum(slot, part));
  }
};

}  // namespace car
