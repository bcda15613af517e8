// The operations of row programs, with JAX's meaning. Every float is held as a float32, and every
// integer or boolean as an int32.
#pragma once

#include "device/stages/codes.cuh"
#include "device/team.cuh"
#include "shared/row_types.h"

#define CAR_EACH CAR_UNROLL for (int i = 0; i < K * N; ++i)

namespace car {

// What a thread holds of a value that differs between columns.
template <class V>
using Slice = Array<V, K * N>;

template <class V>
CAR_DEVICE Slice<V> spread(V v) {
  Slice<V> all;
  CAR_EACH all[i] = v;
  return all;
}

CAR_DEVICE float not_a_number() { return bits_as<float>(0x7FFFFFFFu); }

// A cast to e4m3 does not saturate, unlike the instruction.
CAR_DEVICE float within_e4m3(float v) { return ptx::magnitude(v) <= 464.0f ? v : not_a_number(); }

// Two neighbours as a narrow float, the even one in the low bits.
template <Type kType>
CAR_DEVICE uint32_t encoded(float even, float odd) {
  if constexpr (kType == Type::kE4m3) return fp8_pair(within_e4m3(even), within_e4m3(odd));
  return ptx::to_pair<Dtype(kType)>(even, odd);
}

template <Type kType>
CAR_DEVICE Array<float, 2> decoded(uint32_t pair) {
  if constexpr (kType == Type::kE4m3) return from_fp8_pair(pair);
  return from_pair<Dtype(kType)>(pair);
}

template <Type kType, class V>
CAR_DEVICE V rounded_to(V v) {
  if constexpr (is_float(kType)) return decoded<kType>(encoded<kType>(v, v))[0];
  if constexpr (!is_float(kType)) return int32_t(uint32_t(v) << 24) >> 24;
}

template <Type kType, class V>
CAR_DEVICE Slice<V> rounded_to(Slice<V> v) {
  if constexpr (is_float(kType)) {
    CAR_UNROLL
    for (int i = 0; i < K * N; i += 2) {
      const Array<float, 2> pair = decoded<kType>(encoded<kType>(v[i], v[i + 1]));
      v[i] = pair[0];
      v[i + 1] = pair[1];
    }
  } else {
    CAR_EACH v[i] = rounded_to<kType>(v[i]);
  }
  return v;
}

namespace op {

CAR_DEVICE float add(float a, float b) { return ptx::add(a, b); }
CAR_DEVICE float sub(float a, float b) { return ptx::add(a, -b); }
CAR_DEVICE float mul(float a, float b) { return ptx::multiply(a, b); }
CAR_DEVICE float div(float a, float b) { return ptx::quick_divide(a, b); }
CAR_DEVICE float max(float a, float b) { return ptx::greatest_or_nan(a, b); }
CAR_DEVICE float min(float a, float b) { return -ptx::greatest_or_nan(-a, -b); }
CAR_DEVICE float neg(float a) { return -a; }
CAR_DEVICE float abs(float a) { return ptx::magnitude(a); }
CAR_DEVICE float sign(float a) { return a > 0.0f ? 1.0f : a < 0.0f ? -1.0f : a; }
CAR_DEVICE float floor(float a) { return floorf(a); }
CAR_DEVICE float ceil(float a) { return ceilf(a); }
CAR_DEVICE float round_to_even(float a) { return rintf(a); }
CAR_DEVICE float round_away(float a) { return roundf(a); }
CAR_DEVICE float pow(float a, float b) { return powf(a, b); }
CAR_DEVICE float sqrt(float a) { return sqrtf(a); }
CAR_DEVICE float rsqrt(float a) { return ptx::inverse_root(a); }
CAR_DEVICE float exp(float a) { return expf(a); }
CAR_DEVICE float exp2(float a) { return exp2f(a); }
CAR_DEVICE float expm1(float a) { return expm1f(a); }
CAR_DEVICE float log(float a) { return logf(a); }
CAR_DEVICE float log1p(float a) { return log1pf(a); }
CAR_DEVICE float tanh(float a) { return tanhf(a); }
CAR_DEVICE float logistic(float a) { return div(1.0f, add(1.0f, expf(-a))); }
CAR_DEVICE float erf(float a) { return erff(a); }
CAR_DEVICE float erfc(float a) { return erfcf(a); }

// Integers wrap around.
CAR_DEVICE int32_t add(int32_t a, int32_t b) { return uint32_t(a) + uint32_t(b); }
CAR_DEVICE int32_t sub(int32_t a, int32_t b) { return uint32_t(a) - uint32_t(b); }
CAR_DEVICE int32_t mul(int32_t a, int32_t b) { return uint32_t(a) * uint32_t(b); }
CAR_DEVICE int32_t max(int32_t a, int32_t b) { return a > b ? a : b; }
CAR_DEVICE int32_t min(int32_t a, int32_t b) { return a < b ? a : b; }
CAR_DEVICE int32_t bit_and(int32_t a, int32_t b) { return a & b; }
CAR_DEVICE int32_t bit_or(int32_t a, int32_t b) { return a | b; }
CAR_DEVICE int32_t bit_xor(int32_t a, int32_t b) { return a ^ b; }

template <class V>
CAR_DEVICE int32_t eq(V a, V b) {
  return a == b;
}

template <class V>
CAR_DEVICE int32_t ne(V a, V b) {
  return a != b;
}

template <class V>
CAR_DEVICE int32_t lt(V a, V b) {
  return a < b;
}

template <class V>
CAR_DEVICE int32_t le(V a, V b) {
  return a <= b;
}

template <class V>
CAR_DEVICE V select(int32_t which, V if_false, V if_true) {
  return which ? if_true : if_false;
}

// As in XLA, a float becomes the integer towards zero, within that type's range, and NaN becomes 0.
template <Type kType>
CAR_DEVICE auto convert(float v) {
  if constexpr (is_float(kType)) {
    return v;
  } else if constexpr (kType == Type::kBool) {
    return int32_t(v != 0.0f);
  } else {
    constexpr int32_t kMost = kType == Type::kInt8 ? 127 : 0x7FFFFFFF;
    return v != v ? 0 : v >= float(kMost) ? kMost : v <= float(~kMost) ? ~kMost : int32_t(v);
  }
}

template <Type kType>
CAR_DEVICE auto convert(int32_t v) {
  if constexpr (is_float(kType)) return float(v);
  if constexpr (!is_float(kType)) return kType == Type::kBool ? int32_t(v != 0) : v;
}

// A reduction is one of the team's, on keys of which zero changes nothing.
struct reduce_sum {
  using Join = Sum;
  CAR_DEVICE static uint32_t key(float v) { return bits_as<uint32_t>(v); }
  // Only some teams add zeros, so -0 must not come out of the others.
  CAR_DEVICE static float value(uint32_t key) { return ptx::add(bits_as<float>(key), 0.0f); }
};

// Keys are in the order of their floats, with NaN last.
struct reduce_max {
  using Join = Largest;
  CAR_DEVICE static uint32_t key(float v) {
    const uint32_t bits = bits_as<uint32_t>(v);
    return v != v ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
  }
  CAR_DEVICE static float value(uint32_t key) {
    return bits_as<float>(key >> 31 ? key ^ 1u << 31 : ~key);
  }
};

struct reduce_min {
  using Join = Largest;
  CAR_DEVICE static uint32_t key(float v) { return reduce_max::key(-v); }
  CAR_DEVICE static float value(uint32_t key) { return -reduce_max::value(key); }
};

}  // namespace op

// Gives each value the reduction over its group of kColumns, which lies within one warp. A thread
// folds its own from left to right, and a butterfly joins the lanes. All lanes must call this.
template <class Kind, int kColumns>
CAR_DEVICE Slice<float> in_groups(Slice<float> v) {
  constexpr int kOwn = smaller(kColumns, N);
  CAR_UNROLL
  for (int first = 0; first < K * N; first += kOwn) {
    uint32_t key = Kind::key(v[first]);
    CAR_UNROLL
    for (int i = 1; i < kOwn; ++i) key = Kind::Join::of(key, Kind::key(v[first + i]));
    const float total = Kind::value(across_lanes<typename Kind::Join>(key, kColumns / kOwn));
    CAR_UNROLL
    for (int i = 0; i < kOwn; ++i) v[first + i] = total;
  }
  return v;
}

}  // namespace car
