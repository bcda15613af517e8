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
  return across_lanes<Op>(v);
}

template <>
CAR_DEVICE uint32_t across_warp<Largest>(uint32_t v) {
  return ptx::largest_in_warp(v);
}

// A warp's segments of one reduction. A general kernel's block covers exactly 32 segments at a
// time, so that folding here is the first half of step 3.
template <class Op>
struct Segments {
  Array<uint32_t, K> folded{};

  CAR_DEVICE void include(int k, uint32_t vector_result) {
    const uint32_t segment =
        kNarrow ? across_lanes<Op>(vector_result, Part::kLanes) : across_warp<Op>(vector_result);
    folded[k] = kGeneral ? Op::of(folded[k], segment) : segment;
  }
};

class Team {
  static constexpr bool kClustered = kCluster > 1;
  static constexpr uint32_t kSegments = kCluster * kThreads / kWarp * K;
  static constexpr uint32_t kRoom = round_up(kSegments, kWarp);

  // Reductions alternate between two sets. A warp writes to a set again only after the reduction
  // in between, to which every warp contributes once it has read this one.
  struct Memory {
    ptx::Mailbox mailboxes[2];
    alignas(kWordBytes) uint32_t segments[2][2 * kRoom];
  };

 public:
  CAR_DEVICE explicit Team(const Params& p) : p_(p), first_(ptx::pinned(first_vector())) {}

  // Once, before the first reduction.
  CAR_DEVICE void open() {
    if (kClustered && kSpec.norm) {
      if (ptx::thread() == 0) {
        for (ptx::Mailbox& box : ptx::block_memory<Memory>().mailboxes) ptx::open_mailbox(&box);
      }
      ptx::cluster_arrive();
    }
  }

  CAR_DEVICE int index() const {
    if constexpr (kNarrow) return (ptx::block() * kThreads + ptx::thread()) / Part::kLanes;
    return ptx::block() / kCluster;
  }

  CAR_DEVICE int count() const { return ptx::blocks() / kCluster; }

  // Otherwise every address is computed before the loop over rows, and they spill registers.
  CAR_DEVICE void start_visit() { first_ = ptx::pinned(first_); }

  CAR_DEVICE Part first_part(uint32_t row) const {
    if constexpr (kLeaves) return part_of_leaf(row);
    int columns = kSpec.flat && row + 1 == p_.total_rows ? p_.last_columns : kSpec.columns;
    // The last block's spare lanes stay for the shuffles, with an empty row.
    if constexpr (kNarrow) columns = index() < p_.rows ? kSpec.columns : 0;
    return {row, columns, uint32_t(kSpec.columns), first_};
  }

  // Only a general kernel has more than one. All threads run the same number of parts.
  template <class Visit>
  CAR_DEVICE void each_part(uint32_t row, Visit visit) const {
    Part part = first_part(row);
    if constexpr (kGeneral) {
      constexpr int kVectors = kWarp * kWarp;
      CAR_NO_UNROLL
      for (int done = 0; done < part.columns; done += kVectors * N, part.first += kVectors) {
        visit(part);
      }
    } else {
      visit(part);
    }
  }

  // The reduction over the whole row, in every thread. `meanwhile()` runs while segments travel.
  template <class Op, class Meanwhile>
  CAR_DEVICE float reduce(const Segments<Op>& own, Meanwhile meanwhile) {
    return reduce_each<Op, 1>({{own}}, meanwhile)[0];
  }

  // Several reductions in the time of one, with the bits that each would have alone.
  template <class Op, int kCount, class Meanwhile>
  CAR_DEVICE Array<float, kCount> reduce_each(const Array<Segments<Op>, kCount>& own,
                                              Meanwhile meanwhile) {
    if constexpr (kNarrow) {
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
  CAR_DEVICE Part part_of_leaf(uint32_t row) const {
    const LeafParams& p = with_leaves(p_);
    int leaf = p.leaf_of_row[row < kListedRows ? row : kListedRows - 1];
    static_assert(kMaxLeaves <= 128);
    CAR_NO_UNROLL
    for (int step = 64; step > 0 && row >= kListedRows; step /= 2) {
      if (leaf + step < p.leaf_count && p.leaves[leaf + step].first_row <= row) leaf += step;
    }
    row -= p.leaves[leaf].first_row;
    const uint32_t pitch = kSpec.columns, left = p.leaves[leaf].columns - row * pitch;
    return {row, int(left < pitch ? left : pitch), pitch, first_, leaf};
  }

  // Both butterflies join neighbours first, and so build one balanced tree over a row's vectors.
  // A narrow row's lanes have built its lower levels, and these are the rest.
  template <class Op>
  CAR_DEVICE static uint32_t across_vectors(Segments<Op> own) {
    CAR_UNROLL
    for (int distance = 1; distance < K; distance *= 2) {
      CAR_UNROLL
      for (int k = 0; k < K; k += 2 * distance) {
        own.folded[k] = Op::of(own.folded[k], own.folded[k + distance]);
      }
    }
    return own.folded[0];
  }

  template <class Op, int kCount, class Meanwhile>
  CAR_DEVICE Array<float, kCount> across_warps(const Array<Segments<Op>, kCount>& own,
                                               Meanwhile meanwhile) {
    static_assert(kCount <= 2);
    Memory& memory = ptx::block_memory<Memory>();
    uint32_t* segments = memory.segments[turn_ & 1];
    uint32_t* mine = segments + first_ / kWarp;
    ptx::Mailbox* box = &memory.mailboxes[turn_ & 1];
    if (kClustered) {
      // A cluster barrier here would also wait for every earlier store to global memory.
      if (turn_ == 0) ptx::cluster_wait();
      CAR_UNROLL
      for (int i = 0; i < kCount * K; ++i) {
        const int n = i / K, k = i % K;
        if (lane() < kCluster) {
          ptx::post(lane(), mine + n * kRoom + k, box, own[n].folded[k]);
        }
      }
      if (ptx::thread() == 0) ptx::expect_mail(box, kCount * kSegments * 4);
    } else {
      CAR_UNROLL
      for (int i = 0; i < kCount * K; ++i) {
        const int n = i / K, k = i % K;
        if (lane() == 0) mine[n * kRoom + k] = own[n].folded[k];
      }
    }
    meanwhile();
    if (kClustered) {
      // Like a block barrier, this waits only for the team's own warps, whose waits have deadlines.
      while (!ptx::mail_arrived(box, turn_ >> 1 & 1)) ptx::pause();
    } else {
      ptx::sync_block();
    }
    ++turn_;
    Array<float, kCount> totals;
    CAR_UNROLL
    for (int n = 0; n < kCount; ++n) totals[n] = bits_as<float>(fold<Op>(segments + n * kRoom));
    return totals;
  }

  // Step 3. With at most a segment for each lane, a thread builds the tree's two lowest levels
  // itself, and the levels that would join only zeros come to one step.
  template <class Op>
  CAR_DEVICE static uint32_t fold(const uint32_t* segments) {
    if constexpr (kSegments > kWarp) {
      uint32_t total = segments[lane()];
      CAR_UNROLL
      for (uint32_t i = kWarp; i < kSegments; i += kWarp) {
        if (i + lane() < kSegments) total = Op::of(total, segments[i + lane()]);
      }
      return across_warp<Op>(total);
    }
    constexpr uint32_t kQuads = kSegments <= 4 ? 1 : kSegments <= 8 ? 2 : kSegments <= 16 ? 4 : 8;
    struct alignas(kWordBytes) Quad {
      Word values;
    };
    const uint32_t first = lane() % kQuads * 4;
    Word v = reinterpret_cast<const Quad*>(segments + first)->values;
    CAR_UNROLL
    for (uint32_t i = 0; i < 4; ++i) v[i] = first + i < kSegments ? v[i] : 0;
    const uint32_t total = across_lanes<Op>(Op::of(Op::of(v[0], v[1]), Op::of(v[2], v[3])), kQuads);
    return kQuads < 8 ? Op::of(total, 0) : total;
  }

  CAR_DEVICE static uint32_t first_vector() {
    if constexpr (kNarrow) return ptx::thread() % Part::kLanes;
    return (ptx::block() % kCluster * kThreads + ptx::thread() - lane()) * K + lane();
  }

  const Params& p_;
  uint32_t first_;
  uint32_t turn_ = 0;
};

}  // namespace car
