// What a rank contributes to the sum: rows of x, or weighted sums of experts' rows.
#pragma once

#include "device/stages/experts.cuh"

namespace car {

// A flat leaf's input or result.
CAR_DEVICE Tensor of_leaf(const Params& p, const Part& part, char* Leaf::* which) {
  const Leaf& leaf = with_leaves(p).leaves[part.leaf];
  return {leaf.*which, leaf.columns * kElementBytes};
}

// The whole warp must call this.
CAR_DEVICE Words load_source(const Params& p, const Part& part) {
  if constexpr (kLeaves) return part.load(of_leaf(p, part, &Leaf::x));
  if constexpr (kExperts) return ExpertTerms::sum(p, part);
  return part.load(p.x);
}

}  // namespace car
