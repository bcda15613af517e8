// What a rank contributes to the sum: rows of x, or weighted sums of experts' rows.
#pragma once

#include "device/stages/experts.cuh"

namespace car {

// The whole warp must call this.
template <class C>
CAR_DEVICE typename C::Words load_source(const Params& p, const Part<C>& part) {
  if constexpr (kHas<C, kExpertSum | kExpertGather>) {
    // Only a kernel with every feature is also given plain sources.
    if (!C::kIsFull || p.source != SourceKind::kPlain) return ExpertTerms<C>::sum(p, part);
  }
  return part.load(p.x);
}

}  // namespace car
