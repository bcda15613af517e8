// The first half of a two-shot exchange on the FP8 wire. See reduce_scatter.cuh.
#pragma once

#include "device/stages/sources.cuh"
#include "device/transport/fp8_packets.cuh"

namespace car {

// As PushToOwner in FP8, inside the sender's island, whose member s % island size is the owner. The
// owner's row is quantised like any other, so a sum does not depend on who owns it.
struct PushFp8ToOwner {
  const Params& p;
  const Team& team;
  Link& link;

  CAR_DEVICE static uint32_t size() { return kSpec.islands ? kWorld / 2 : kWorld; }
  CAR_DEVICE uint32_t place() const {
    return kSpec.islands ? p.islands.places[link.rank()] : link.rank();
  }
  CAR_DEVICE int island() const { return kSpec.islands && place() >= size(); }
  CAR_DEVICE uint32_t member() const { return place() - island() * size(); }
  CAR_DEVICE int rank_of(int island, int member) const {
    return kSpec.islands ? p.islands.ranks[island * size() + member] : member;
  }

  CAR_DEVICE void scatter(int slot, uint32_t row) const {
    const int owner = slot % size();
    const uint32_t offset = (slot - owner + member()) * kSpec.row_bytes;
    team.each_part(row, [&](const Part& part) {
      const Words words = load_source(p, part);
      Floats values;
      CAR_UNROLL
      for (int k = 0; k < K; ++k) values[k] = unpack(words[k]);
      const Fp8Packets wire(link);
      wire.send(rank_of(island(), owner), offset, part, wire.encode(values));
    });
  }

  template <class Use>
  CAR_DEVICE void reduce(int slot, const Part& part, Use use) const {
    const uint32_t stride = kSpec.row_bytes, offset = (slot - member()) * stride;
    auto sender = [&](int i) { return rank_of(island(), i); };
    use(pack_all(Fp8Packets(link).take_sum(offset, stride, size(), part, sender)));
  }
};

}  // namespace car
