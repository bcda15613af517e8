// The threads that finish one row together: a block, a cluster of blocks, or for a narrow row a
// few lanes.
//
// The order of a row's reduction depends on its width and dtype alone, whatever the team's shape:
//   1. a thread folds one vector, left to right;
//   2. a butterfly joins the 32 consecutive vectors of a segment;
//   3. lane l folds the segments l, l + 32, ..., and a last butterfly joins the lanes.
// Segments past the end of the row are zero, and change nothing.
#pragma once

#include "device/vectors.cuh"

namespace car {

constexpr int kMaxSegments = 256;

CAR_DEVICE uint32_t lane() { return ptx::thread() % kWarp; }

// Reductions work on the bits of floats, and Largest on magnitudes, so zero is the identity of
// both.
struct Sum {
  CAR_DEVICE static uint32_t of(uint32_t a, uint32_t b) {
    return bits_as<uint32_t>(ptx::add(bits_as<float>(a), bits_as<float>(b)));
  }
};

// NaN has the largest bits, so it is never lost.
struct Largest {
  CAR_DEVICE static uint32_t of(uint32_t a, uint32_t b) { return a > b ? a : b; }
};

// Reduces over aligned groups of `lanes`, a power of two. Every lane gets its group's result.
template <class Op>
CAR_DEVICE uint32_t across_lanes(uint32_t v, uint32_t lanes = kWarp) {
  CAR_UNROLL
  for (uint32_t distance = 1; distance < kWarp; distance *= 2) {
    if (distance < lanes) v = Op::of(v, ptx::from_partner(v, distance));
  }
  return v;
}

template <class Op>
CAR_DEVICE uint32_t across_warp(uint32_t v) {
  if constexpr (std::is_same_v<Op, Largest>) return ptx::largest_in_warp(v);
  return across_lanes<Op>(v);
}

// A warp's segments of one reduction. A general kernel's block covers exactly 32 segments at a
// time, so that folding here is the first half of step 3.
template <class C, class Op>
struct Segments {
  Array<uint32_t, C::K> folded{};

  CAR_DEVICE void include(const Part<C>& part, int k, uint32_t vector_result) {
    const uint32_t segment =
        C::kNarrow ? across_lanes<Op>(vector_result, part.lanes()) : across_warp<Op>(vector_result);
    folded[k] = C::kGeneral ? Op::of(folded[k], segment) : segment;
  }
};

template <class C>
class Team {
  // Reductions alternate between two sets. A warp writes to a set again only after the reduction
  // in between, to which every warp contributes once it has read this one.
  struct Memory {
    ptx::Mailbox mailboxes[2];
    uint32_t segments[2][(kHas<C, kCentred | kTwoSums> ? 2 : 1) * kMaxSegments];
  };

 public:
  CAR_DEVICE explicit Team(const Params& p) : p_(p), first_(ptx::pinned(first_vector())) {}

  // Once, before the first reduction.
  CAR_DEVICE void open() {
    if (clustered() && p_.options.norm) {
      if (ptx::thread() == 0) {
        for (ptx::Mailbox& box : ptx::block_memory<Memory>().mailboxes) ptx::open_mailbox(&box);
      }
      ptx::cluster_arrive();
    }
  }

  CAR_DEVICE int index() const {
    if constexpr (C::kNarrow) {
      return ptx::block() * (ptx::threads() >> p_.lane_shift) + (ptx::thread() >> p_.lane_shift);
    }
    return ptx::block() >> p_.cluster_shift;
  }

  CAR_DEVICE int count() const { return ptx::blocks() >> p_.cluster_shift; }

  // Otherwise every address is computed before the loop over rows, and they spill registers.
  CAR_DEVICE void start_visit() { first_ = ptx::pinned(first_); }

  CAR_DEVICE Part<C> first_part(uint32_t row) const {
    if constexpr (C::kLeaves) return part_of_leaf(row);
    int columns = row + 1 == p_.total_rows ? p_.last_columns : p_.columns;
    // The last block's spare lanes stay for the shuffles, with an empty row.
    if constexpr (C::kNarrow) columns = index() < p_.rows ? p_.columns : 0;
    return {row, columns, uint32_t(p_.columns), first_, narrow_lanes()};
  }

  // Only a general kernel has more than one. All threads run the same number of parts.
  template <class Visit>
  CAR_DEVICE void each_part(uint32_t row, Visit visit) const {
    Part<C> part = first_part(row);
    if constexpr (C::kGeneral) {
      constexpr int kVectors = kWarp * kWarp;
      CAR_NO_UNROLL
      for (int done = 0; done < part.columns; done += kVectors * C::N, part.first += kVectors) {
        visit(part);
      }
    } else {
      visit(part);
    }
  }

  // The reduction over the whole row, in every thread. `meanwhile()` runs while segments travel.
  template <class Op, class Meanwhile>
  CAR_DEVICE float reduce(const Segments<C, Op>& own, Meanwhile meanwhile) {
    return reduce_each<Op, 1>({{own}}, meanwhile)[0];
  }

  // Several reductions in the time of one, with the bits that each would have alone.
  template <class Op, int kCount, class Meanwhile>
  CAR_DEVICE Array<float, kCount> reduce_each(const Array<Segments<C, Op>, kCount>& own,
                                              Meanwhile meanwhile) {
    if constexpr (C::kNarrow) {
      meanwhile();
      Array<float, kCount> totals;
      CAR_UNROLL
      for (int n = 0; n < kCount; ++n) totals[n] = bits_as<float>(across_vectors(own[n]));
      return totals;
    } else {
      return across_warps(own, meanwhile);
    }
  }

 private:
  CAR_DEVICE Part<C> part_of_leaf(uint32_t row) const {
    const LeafParams& p = with_leaves(p_);
    int leaf = p.leaf_of_row[row < kListedRows ? row : kListedRows - 1];
    static_assert(kMaxLeaves <= 128);
    CAR_NO_UNROLL
    for (int step = 64; step > 0 && row >= kListedRows; step /= 2) {
      if (leaf + step < p.leaf_count && p.leaves[leaf + step].first_row <= row) leaf += step;
    }
    row -= p.leaves[leaf].first_row;
    const uint32_t pitch = p.columns, left = p.leaves[leaf].columns - row * pitch;
    return {row, int(left < pitch ? left : pitch), pitch, first_, 0, leaf};
  }

  // Both butterflies join neighbours first, and so build one balanced tree over a row's vectors.
  // A narrow row's lanes have built its lower levels, and these are the rest.
  template <class Op>
  CAR_DEVICE static uint32_t across_vectors(Segments<C, Op> own) {
    CAR_UNROLL
    for (int distance = 1; distance < C::K; distance *= 2) {
      CAR_UNROLL
      for (int k = 0; k < C::K; k += 2 * distance) {
        own.folded[k] = Op::of(own.folded[k], own.folded[k + distance]);
      }
    }
    return own.folded[0];
  }

  template <class Op, int kCount, class Meanwhile>
  CAR_DEVICE Array<float, kCount> across_warps(const Array<Segments<C, Op>, kCount>& own,
                                               Meanwhile meanwhile) {
    static_assert(kCount <= 2 && kCount * kMaxSegments * 4 <= sizeof(Memory::segments[0]));
    Memory& memory = ptx::block_memory<Memory>();
    uint32_t* segments = memory.segments[turn_ & 1];
    uint32_t* mine = segments + first_ / kWarp;
    const uint32_t count = (ptx::threads() / kWarp << p_.cluster_shift) * C::K;
    ptx::Mailbox* box = &memory.mailboxes[turn_ & 1];
    if (clustered()) {
      // A cluster barrier here would also wait for every earlier store to global memory.
      if (turn_ == 0) ptx::cluster_wait();
      CAR_UNROLL
      for (int i = 0; i < kCount * C::K; ++i) {
        const int n = i / C::K, k = i % C::K;
        if (lane() < 1u << p_.cluster_shift) {
          ptx::post(lane(), mine + n * kMaxSegments + k, box, own[n].folded[k]);
        }
      }
      if (ptx::thread() == 0) ptx::expect_mail(box, kCount * count * 4);
    } else {
      CAR_UNROLL
      for (int i = 0; i < kCount * C::K; ++i) {
        const int n = i / C::K, k = i % C::K;
        if (lane() == 0) mine[n * kMaxSegments + k] = own[n].folded[k];
      }
    }
    meanwhile();
    if (clustered()) {
      // Like a block barrier, this waits only for the team's own warps, whose waits have deadlines.
      while (!ptx::mail_arrived(box, turn_ >> 1 & 1)) ptx::pause();
    } else {
      ptx::sync_block();
    }
    ++turn_;
    auto fold = [&](const uint32_t* values) {
      uint32_t total = lane() < count ? values[lane()] : 0;
      CAR_NO_UNROLL
      for (uint32_t i = lane() + kWarp; i < count; i += kWarp) total = Op::of(total, values[i]);
      return total;
    };
    Array<uint32_t, kCount> folded;
    folded[0] = fold(segments);
    if constexpr (kCount == 2) folded[1] = fold(segments + kMaxSegments);
    Array<float, kCount> totals;
    CAR_UNROLL
    for (int n = 0; n < kCount; ++n) totals[n] = bits_as<float>(across_warp<Op>(folded[n]));
    return totals;
  }

  CAR_DEVICE bool clustered() const { return !C::kGeneral && !C::kNarrow && p_.cluster_shift != 0; }
  CAR_DEVICE uint32_t narrow_lanes() const { return 1u << p_.lane_shift; }

  CAR_DEVICE uint32_t first_vector() const {
    if constexpr (C::kNarrow) return ptx::thread() & (narrow_lanes() - 1);
    const uint32_t block = ptx::block() & ((1 << p_.cluster_shift) - 1);
    return (block * ptx::threads() + ptx::thread() - lane()) * C::K + lane();
  }

  const Params& p_;
  uint32_t first_;
  uint32_t turn_ = 0;
};

}  // namespace car
