// A row as a weighted sum of experts' rows.
#pragma once

#include "device/team.cuh"

namespace car {

// A warp adds a row's terms in order, a batch at a time. Lane i fetches the index and the weight of
// term i for the whole warp.
//
// A batch has no branch between its loads and its arithmetic. Across one, the compiler waits for
// all of the loads at once, and nothing is added until the last has arrived.
class ExpertTerms {
  static constexpr bool kGathers = kSpec.source == SourceKind::kExpertGather;
  static constexpr bool kFloatWeights = kSpec.expert_weights == Stored::kWider || N == 4;
  static constexpr bool kNamed = kGathers || kSpec.expert_bias;  // lanes tell a term's row
  // As many rows are in flight as fit the registers.
  static constexpr bool kCrowded = !kOneRow && (!kTwoRanks || ptx::kBlackwell);
  static constexpr int kMostTerms = kGeneral ? 1 : kOneRow && K <= 2 ? 8 : (kCrowded ? 4 : 8) / K;
  // Then a row is one batch, in straight-line code.
  static constexpr bool kStraight = kSpec.experts <= kMostTerms && !kSpec.expert_bias;
  static constexpr int kBatch = kStraight && kSpec.experts ? kSpec.experts : kMostTerms;

 public:
  CAR_DEVICE static Words sum(const Params& p, const Part& part) {
    ExpertTerms terms(p, part);
    Words shared{};
    auto load_shared = [&] {
      if constexpr (kSpec.shared_expert) shared = part.load(p.experts.shared);
    };
    // With more vectors there are no registers in which it could wait.
    if constexpr (K == 1 && !kStraight) load_shared();
    if constexpr (kStraight) {
      terms.load_terms(0);
      terms.add(0);
    } else {
      CAR_NO_UNROLL
      do {
        terms.add_all();
      } while (terms.turn_to_biases());
    }
    if constexpr (K != 1 || kStraight) load_shared();
    return terms.finish(shared);
  }

 private:
  static constexpr uint32_t kNoRow = ~0u;

  CAR_DEVICE ExpertTerms(const Params& p, const Part& part) : p_(p), e_(p.experts), part_(part) {
    if constexpr (kSpec.expert_count) {
      count_ = smaller(int(ptx::load_part_if(true, own(e_.count), 0)), kSpec.experts);
    }
  }

  // The experts' biases are a second round of terms, with the same weights.
  CAR_DEVICE bool turn_to_biases() { return biases_ = kSpec.expert_bias && !biases_; }

  // Where a term of an ExpertSum is, among both the rows of x and the weights.
  CAR_DEVICE uint32_t place(int term) const { return term * p_.total_rows + part_.row; }

  CAR_DEVICE void load_terms(int first) {
    const int term = first + lane();
    const bool active = term < count_;
    const uint64_t at =
        kGathers ? uint64_t(part_.row) * kSpec.experts + uint32_t(term) : place(term);
    row_ = active && !kGathers ? place(term) : kNoRow;
    if constexpr (kGathers) row_ = ptx::load_part_if(active, own(e_.indices) + 4 * at, row_);
    if (biases_) {
      const bool counts = row_ < e_.rows;
      row_ = counts ? term : kNoRow;
      if constexpr (kGathers) row_ = ptx::load_part_if(counts, own(e_.ids) + 4 * at, row_);
    }
    if constexpr (has(kSpec.expert_weights)) {
      weight_ = kFloatWeights ? ptx::load_part_if(active, own(e_.weights) + 4 * at, 0)
                              : ptx::load_half_if(active, own(e_.weights) + 2 * at, 0);
    }
  }

  // A negative index is huge.
  CAR_DEVICE bool exists(uint32_t row) const { return row < (biases_ ? e_.bias_rows : e_.rows); }

  // A term that does not count loads zeros, and its weight may be NaN.
  CAR_DEVICE float weight() const {
    const float stored = kFloatWeights ? bits_as<float>(weight_) : from_pair(weight_)[0];
    return !exists(row_) ? 0.0f : has(kSpec.expert_weights) ? stored : 1.0f;
  }

  CAR_DEVICE void add(int first) {
    const char* start = ptx::pinned(part_.in_row(0).at(biases_ ? e_.bias : p_.x, 0));
    const uint32_t row_bytes = kSpec.columns * kElementBytes;
    // Shuffles between the loads would make the compiler wait for each.
    Array<uint32_t, kBatch> from;
    CAR_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      from[i] = kNamed ? ptx::from_lane(row_, first + i) : place(first + i);
    }
    Array<Words, kBatch> rows;
    CAR_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const bool counts = kNamed ? exists(from[i]) : first + i < count_;
      CAR_UNROLL
      for (int k = 0; k < K; ++k) {
        const char* at = start + uint64_t(from[i]) * row_bytes + k * kSegmentBytes;
        // While every row has a team, the experts' rows fit the cache, and are left in it.
        constexpr bool kOnce = kStreams && !kOneRow;
        rows[i][k] = load_masked<kOnce>(at, counts ? part_.bytes(k) : 0);
      }
    }
    const uint32_t mine = bits_as<uint32_t>(weight());
    Array<float, kBatch> weights;
    CAR_UNROLL
    for (int i = 0; i < kBatch; ++i) weights[i] = bits_as<float>(ptx::from_lane(mine, first + i));
    CAR_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      CAR_UNROLL
      for (int k = 0; k < K; ++k) {
        accumulate(total_[k], scaled(unpack(rows[i][k]), weights[i]));
      }
    }
  }

  CAR_DEVICE void add_all() {
    CAR_NO_UNROLL
    for (int first = 0; first < count_; first += kBatch) {
      if (first % kWarp == 0) load_terms(first);
      add(first);
    }
  }

  // An infinite weight must not turn the zeros past the end of the row into NaN.
  CAR_DEVICE Words finish(const Words& shared) {
    Words words;
    CAR_UNROLL
    for (int k = 0; k < K; ++k) {
      accumulate(total_[k], unpack(shared[k]));
      CAR_UNROLL
      for (int n = 0; n < N; ++n) {
        if (kGeneral && n >= part_.left(k)) total_[k][n] = 0.0f;
      }
      words[k] = part_.valid(k) ? pack(total_[k]) : Word{};
    }
    return words;
  }

  const Params& p_;
  const Experts& e_;
  const Part& part_;
  int count_ = kSpec.experts;
  bool biases_ = false;
  uint32_t row_, weight_ = 0;  // this lane's term
  Floats total_{};
};

}  // namespace car
