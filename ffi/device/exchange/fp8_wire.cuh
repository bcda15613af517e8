// Two-shot with every hop in block-scaled FP8, on one island of ranks or on two.
//   1. Scatter each row to its owner in the sender's island.
//   2. With two islands, the owner sends its island's sum to itself and to its twin in the other.
//   3. The owner adds what it received, and pushes the total to its island.
//   4. Every rank decodes the total and runs the epilogue.
// Twins add the same two quantised sums in the same order, so all ranks end with the same bits.
#pragma once

#include "device/exchange/linked.cuh"
#include "device/exchange/reduce_scatter.cuh"

namespace car {

template <class C>
class Fp8Wire : public Linked<C> {
  using Linked<C>::p_, Linked<C>::team_, Linked<C>::link_;

 public:
  using Linked<C>::Linked;

  CAR_DEVICE int lead() const { return (relays() + 1) * this->stage(); }

  CAR_DEVICE void before(int slot) {
    const int scattered = slot + lead();
    if (this->exists(scattered)) ranks().scatter(scattered, this->row(scattered));
    CAR_NO_UNROLL
    for (int hop = 0; hop < relays(); ++hop) {
      const int relayed = scattered - (hop + 1) * this->stage();
      if (this->exists(relayed) && relayed % ranks().size() == ranks().member())
        relay(relayed, hop);
    }
  }

  CAR_DEVICE typename C::Words sum(int slot, const Part<C>& part) {
    auto owner = [&](int) { return ranks().rank_of(ranks().island(), slot % ranks().size()); };
    return pack_all<C>(Fp8Packets<C>(link_).take_sum(total_offset(slot), 0, 1, part, owner));
  }

 private:
  CAR_DEVICE PushFp8ToOwner<C> ranks() { return {p_, team_, link_}; }
  CAR_DEVICE int relays() const { return p_.peers.island_size == link_.world() ? 1 : 2; }

  CAR_DEVICE uint32_t total_offset(int slot) const {
    return p_.peers.area_bytes + slot * p_.peers.row_bytes;
  }

  CAR_DEVICE void relay(int slot, int hop) {
    const PushFp8ToOwner<C> r = ranks();
    const uint32_t stride = p_.peers.row_bytes;
    const uint32_t from_island = (slot - r.member()) * stride;
    const uint32_t from_twins = 2 * p_.peers.area_bytes + from_island;
    const bool first = hop == 0, last = hop + 1 == relays();
    auto rank_of = [&](bool in_island, int i) {
      return in_island ? r.rank_of(r.island(), i) : r.rank_of(i, r.member());
    };
    team_.each_part(this->row(slot), [&](const Part<C>& part) {
      const Fp8Packets<C> wire(link_);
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
