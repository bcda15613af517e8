// What a rank contributes to the sum: rows of x, or weighted sums of experts' rows.
#pragma once

#include "device/vectors.cuh"

namespace car {

template <class C>
CAR_DEVICE float expert_weight(const Experts& e, uint64_t index) {
  using T = typename C::T;
  if (!e.weights.data) return 1.0f;
  if (e.float_weights) return reinterpret_cast<const float*>(own(e.weights))[index];
  return float(reinterpret_cast<const T*>(own(e.weights))[index]);
}

template <class C>
CAR_DEVICE typename C::Words sum_experts(const Params& p, const Part<C>& part) {
  using T = typename C::T;
  // This many rows are in flight at once.
  constexpr int kBatch = C::kGeneral || C::K == 4 ? 1 : 8 / (C::K * C::K);
  const Experts& e = p.experts;
  const bool gathers = p.source == SourceKind::kExpertGather;
  const int count = ptx::load_part_if(e.count.data, own(e.count), e.k);
  const int terms = count < e.k ? count : e.k;

  typename C::Floats total{};
  typename C::Words shared = part.load(e.shared);
  CAR_NO_UNROLL
  for (int first = 0; first < terms; first += kBatch) {
    Array<uint32_t, kBatch> indices;
    Array<float, kBatch> weights;
    CAR_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const uint32_t term = first + i;
      const bool active = first + i < terms;
      const uint64_t at =
          gathers ? uint64_t(part.row) * e.k + term : uint64_t(term) * p.total_rows + part.row;
      indices[i] =
          ptx::load_part_if(active && gathers, own(e.indices) + 4 * at, active ? term : ~0u);
      weights[i] = active ? expert_weight<C>(e, at) : 0.0f;
    }
    auto exists = [&](int i) { return indices[i] < e.outputs; };  // a negative index is huge
    Array<typename C::Words, kBatch> rows;
    CAR_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      Part<C> expert = part.in_row(gathers ? indices[i] : indices[i] * p.total_rows + part.row);
      if (!exists(i)) expert.columns = 0;
      rows[i] = expert.load(p.x);
    }
    CAR_UNROLL
    for (int i = 0; i < kBatch * C::K; ++i) {
      Values<T> v = unpack<T>(rows[i / C::K][i % C::K]);
      CAR_UNROLL
      for (int n = 0; n < C::N; ++n) v[n] = ptx::multiply(weights[i / C::K], v[n]);
      // An infinite weight must not turn the zeros past the end of the row into NaN.
      CAR_UNROLL
      for (int n = 0; n < C::N; ++n) {
        if (C::kGeneral && n >= part.left(i % C::K)) v[n] = 0.0f;
      }
      if (exists(i / C::K) && part.valid(i % C::K)) accumulate(total[i % C::K], v);
    }
  }
  CAR_UNROLL
  for (int k = 0; k < C::K; ++k) accumulate(total[k], unpack<T>(shared[k]));
  return pack_all<C>(total);
}

template <class C>
CAR_DEVICE typename C::Words load_source(const Params& p, const Part<C>& part) {
  if constexpr (!C::kLean) {
    if (p.source != SourceKind::kPlain) return sum_experts(p, part);
  }
  return part.load(p.x);
}

}  // namespace car
