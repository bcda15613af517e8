// Two-shot with every hop in block-scaled FP8, on one island of ranks or on two.
//   1. Scatter each row to its owner in the sender's island.
//   2. With two islands, the owner sends its island's sum to itself and to its twin in the other.
//   3. The owner adds what it received, and pushes the total to its island.
//   4. Every rank decodes the total and runs the epilogue.
// Twins add the same two quantised sums in the same order, so all ranks end with the same bits.
#pragma once

#include "device/exchange/fp8_scatter.cuh"
#include "device/exchange/linked.cuh"

namespace car {

class Fp8Wire : public Linked {
 public:
  using Linked::Linked;

  CAR_DEVICE int lead() const { return (relays() + 1) * stage(); }

  CAR_DEVICE void before(int slot) {
    const int scattered = slot + lead();
    if (exists(scattered)) ranks().scatter(scattered, row(scattered));
    CAR_NO_UNROLL
    for (int hop = 0; hop < relays(); ++hop) {
      const int relayed = scattered - (hop + 1) * stage();
      if (exists(relayed) && relayed % ranks().size() == ranks().member()) relay(relayed, hop);
    }
  }

  CAR_DEVICE Words sum(int slot, const Part& part) {
    auto owner = [&](int) { return ranks().rank_of(ranks().island(), slot % ranks().size()); };
    return pack_all(Fp8Packets(link_).take_sum(total_offset(slot), 0, 1, part, owner));
  }

 private:
  CAR_DEVICE PushFp8ToOwner ranks() { return {p_, team_, link_}; }
  CAR_DEVICE int relays() const { return kSpec.islands ? 2 : 1; }

  CAR_DEVICE uint32_t total_offset(int slot) const {
    return p_.peers.area_bytes + slot * kSpec.row_bytes;
  }

  CAR_DEVICE void relay(int slot, int hop) {
    const PushFp8ToOwner r = ranks();
    const uint32_t stride = kSpec.row_bytes;
    const uint32_t from_island = (slot - r.member()) * stride;
    const uint32_t from_twins = 2 * p_.peers.area_bytes + from_island;
    const bool first = hop == 0, last = hop + 1 == relays();
    auto rank_of = [&](bool in_island, int i) {
      return in_island ? r.rank_of(r.island(), i) : r.rank_of(i, r.member());
    };
    team_.each_part(row(slot), [&](const Part& part) {
      const Fp8Packets wire(link_);
      const auto packet =
          wire.encode(wire.take_sum(first ? from_island : from_twins, stride, first ? r.size() : 2,
                                    part, [&](int i) { return rank_of(first, i); }));
      const uint32_t to = last ? total_offset(slot) : from_twins + r.island() * stride;
      const int count = last ? r.size() : 2;
      CAR_NO_UNROLL
      for (int i = 1; i <= count; ++i) {
        wire.send(rank_of(last, (r.member() + i) % count), to, part, packet);
      }
    });
  }
};

}  // namespace car
