// Holds a row between passes: in registers, or for a general kernel in shared memory or scratch.
#pragma once

#include "device/vectors.cuh"

namespace car {

template <class C>
class Stash {
 public:
  CAR_DEVICE explicit Stash(const Params& p) {
    if constexpr (C::kGeneral) {
      float* scratch = reinterpret_cast<float*>(own(p.scratch));
      row_ = p.columns <= kSharedRowColumns
                 ? ptx::dynamic_block_memory()
                 : scratch + int64_t(ptx::block()) * round_up(p.columns, 8);
    }
  }

  CAR_DEVICE void put(const Part<C>& part, const typename C::Floats& v) {
    if constexpr (C::kGeneral) {
      CAR_UNROLL
      for (int k = 0; k < C::K; ++k) {
        if (part.valid(k)) at(part, k).values = v[k];
      }
    } else {
      held_ = v;
    }
  }

  CAR_DEVICE typename C::Floats get(const Part<C>& part) {
    if constexpr (C::kGeneral) {
      typename C::Floats v{};
      CAR_UNROLL
      for (int k = 0; k < C::K; ++k) {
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
    Values<typename C::T> values;
  };

  CAR_DEVICE Vector& at(const Part<C>& part, int k) {
    return *reinterpret_cast<Vector*>(row_ + part.column(k));
  }

  float* row_ = nullptr;
  typename C::Floats held_;
};

}  // namespace car
