// Holds a row between passes: in registers, or for a general kernel in shared memory or scratch.
#pragma once

#include "device/vectors.cuh"

namespace car {

class Stash {
 public:
  CAR_DEVICE explicit Stash(const Params& p) {
    if constexpr (kGeneral) {
      float* scratch = reinterpret_cast<float*>(own(p.scratch));
      row_ = kSpec.columns <= kSharedRowColumns
                 ? ptx::dynamic_block_memory()
                 : scratch + int64_t(ptx::block()) * round_up(kSpec.columns, 8);
    }
  }

  CAR_DEVICE void put(const Part& part, const Floats& v) {
    if constexpr (kGeneral) {
      CAR_UNROLL
      for (int k = 0; k < K; ++k) {
        if (part.valid(k)) at(part, k).values = v[k];
      }
    } else {
      held_ = v;
    }
  }

  CAR_DEVICE Floats get(const Part& part) {
    if constexpr (kGeneral) {
      Floats v{};
      CAR_UNROLL
      for (int k = 0; k < K; ++k) {
        if (part.valid(k)) v[k] = at(part, k).values;
      }
      return v;
    } else {
      return held_;
    }
  }

  CAR_DEVICE const float* row() const { return row_; }

 private:
  struct alignas(kWordBytes) Vector {
    Values values;
  };

  CAR_DEVICE Vector& at(const Part& part, int k) {
    return *reinterpret_cast<Vector*>(row_ + part.column(k));
  }

  float* row_ = nullptr;
  Floats held_;
};

}  // namespace car
