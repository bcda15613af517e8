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

template <int kLanes>
CAR_DEVICE Array<uint32_t, kLanes> from_each_lane(uint32_t v) {
  Array<uint32_t, kLanes> all;
  CAR_UNROLL
  for (int i = 0; i < kLanes; ++i) all[i] = kLanes == 1 ? v : ptx::from_lane(v, i);
  return all;
}

template <class C, class Meanwhile>
CAR_DEVICE typename C::Words sum_experts(const Params& p, const Part<C>& part,
                                         Meanwhile meanwhile) {
  using T = typename C::T;
  // As many rows are in flight as fit the registers. Lane i fetches the term of the i-th for the
  // whole warp.
  constexpr int kBatch = C::kGeneral || C::K == 4         ? 1
                         : C::K == 1                      ? 8
                         : C::kHasRare || ptx::kBlackwell ? 2
                                                          : 4;
  const Experts& e = p.experts;
  const int count = ptx::load_part_if(e.count.data, own(e.count), e.k);
  const int terms = count < e.k ? count : e.k;
  const uint32_t stride = p.source == SourceKind::kExpertGather ? 1 : p.total_rows;
  const uint32_t base = p.source == SourceKind::kExpertGather ? 0 : part.row;
  const char* start = ptx::pinned(part.in_row(0).at(p.x, 0));
  const uint32_t row_bytes = p.columns * sizeof(T);
  constexpr uint32_t kNoRow = ~0u;

  typename C::Floats total{};
  // With more vectors there are no registers in which it could wait.
  typename C::Words shared = C::K == 1 ? part.load(e.shared) : typename C::Words{};
  int first = 0;
  CAR_NO_UNROLL
  do {
    const int term = first + lane() % kBatch;
    const Term mine = load_term<C>(p, part.row, term, term < terms);
    const bool counts = mine.index < e.outputs;  // a negative index is huge
    // Shuffles between the loads would make the compiler wait for each.
    const auto from = from_each_lane<kBatch>(counts ? base + mine.index * stride : kNoRow);
    Array<typename C::Words, kBatch> rows;
    CAR_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      CAR_UNROLL
      for (int k = 0; k < C::K; ++k) {
        const int bytes = from[i] == kNoRow ? 0 : part.bytes(p.x, k);
        rows[i][k] =
            load_masked<C>(start + uint64_t(from[i]) * row_bytes + k * kSegmentBytes, bytes);
      }
    }
    meanwhile();
    // A term that does not count has loaded zeros, and its weight may be NaN.
    const float weight = counts ? weight_of<C>(e, mine.weight) : 0.0f;
    const auto weights = from_each_lane<kBatch>(bits_as<uint32_t>(weight));
    CAR_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const float factor = bits_as<float>(weights[i]);
      CAR_UNROLL
      for (int k = 0; k < C::K; ++k) accumulate(total[k], scaled(unpack<T>(rows[i][k]), factor));
    }
    first += kBatch;
  } while (first < terms);
  if (C::K != 1) shared = part.load(e.shared);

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
