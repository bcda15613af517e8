// What a rank contributes to the sum: rows of x, or weighted sums of experts' rows.
#pragma once

#include "device/team.cuh"

namespace car {

// One lane's term of a row: which of x's rows it adds, and the bits of its weight.
struct Term {
  uint32_t index, weight;
};

template <class C>
CAR_DEVICE Term load_term(const Params& p, uint32_t row, uint32_t term, bool active) {
  const Experts& e = p.experts;
  const bool gathers = p.source == SourceKind::kExpertGather;
  const uint64_t at = gathers ? uint64_t(row) * e.k + term : uint64_t(term) * p.total_rows + row;
  const bool weighted = active && e.weights.data;
  uint32_t weight = ptx::load_part_if(weighted && e.float_weights, own(e.weights) + 4 * at, 0);
  weight = ptx::load_half_if(weighted && !e.float_weights, own(e.weights) + 2 * at, weight);
  return {ptx::load_part_if(active && gathers, own(e.indices) + 4 * at, active ? term : ~0u),
          weight};
}

template <class C>
CAR_DEVICE float weight_of(const Experts& e, uint32_t bits) {
  const float stored = e.float_weights ? bits_as<float>(bits) : unpack<typename C::T>({{bits}})[0];
  return e.weights.data ? stored : 1.0f;
}

template <class C, class Meanwhile>
CAR_DEVICE typename C::Words sum_experts(const Params& p, const Part<C>& part,
                                         Meanwhile meanwhile) {
  using T = typename C::T;
  // This many rows are in flight at once. Lane i fetches the term of the i-th for the whole warp.
  constexpr int kBatch = C::kGeneral || C::K == 4 ? 1 : C::K == 1 ? 8 : C::kHasRare ? 2 : 4;
  const Experts& e = p.experts;
  const int count = ptx::load_part_if(e.count.data, own(e.count), e.k);
  const int terms = count < e.k ? count : e.k;
  const uint32_t stride = p.source == SourceKind::kExpertGather ? 1 : p.total_rows;
  const uint32_t base = p.source == SourceKind::kExpertGather ? 0 : part.row;

  typename C::Floats total{};
  const typename C::Words shared = part.load(e.shared);
  int first = 0;
  CAR_NO_UNROLL
  do {
    const int term = first + lane() % kBatch;
    const Term mine = load_term<C>(p, part.row, term, term < terms);
    Array<typename C::Words, kBatch> rows;
    CAR_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const uint32_t index = ptx::from_lane(mine.index, i);
      Part<C> expert = part.in_row(base + index * stride);
      if (index >= e.outputs) expert.columns = 0;  // a negative index is huge
      rows[i] = expert.load(p.x);
    }
    meanwhile();
    // A term that does not count has loaded zeros, and its weight may be NaN.
    const float weight = mine.index < e.outputs ? weight_of<C>(e, mine.weight) : 0.0f;
    CAR_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const float factor = bits_as<float>(ptx::from_lane(bits_as<uint32_t>(weight), i));
      CAR_UNROLL
      for (int k = 0; k < C::K; ++k) accumulate(total[k], scaled(unpack<T>(rows[i][k]), factor));
    }
    first += kBatch;
  } while (first < terms);

  CAR_UNROLL
  for (int k = 0; k < C::K; ++k) {
    accumulate(total[k], unpack<T>(shared[k]));
    // An infinite weight must not turn the zeros past the end of the row into NaN.
    CAR_UNROLL
    for (int n = 0; n < C::N; ++n) {
      if ((C::kGeneral ? n : 0) >= part.left(k)) total[k][n] = 0.0f;
    }
  }
  return pack_all<C>(total);
}

// The whole warp must call this. `meanwhile()` runs at least once, while loads are in flight.
template <class C, class Meanwhile>
CAR_DEVICE typename C::Words load_source(const Params& p, const Part<C>& part,
                                         Meanwhile meanwhile) {
  if constexpr (C::kHasExperts) {
    // Only a kernel with every feature is also given plain sources.
    if (!C::kHasRare || p.source != SourceKind::kPlain) return sum_experts(p, part, meanwhile);
  }
  const typename C::Words words = part.load(p.x);
  meanwhile();
  return words;
}

template <class C>
CAR_DEVICE typename C::Words load_source(const Params& p, const Part<C>& part) {
  return load_source(p, part, [] {});
}

}  // namespace car
