// The arithmetic of each quantiser, on one thread's values. All of it saturates, and keeps NaN.
#pragma once

#include "device/vectors.cuh"

namespace car {

constexpr float kLargestFp8 = 448.0f;
constexpr float kLargestFp4 = 6.0f;
constexpr float kLargestInt8 = 127.0f;
constexpr float kLeastNormalFloat = 0x1p-126f;
constexpr uint32_t kInfinityBits = 0x7F800000;

template <int N>
CAR_DEVICE uint32_t largest_magnitude(const Array<float, N>& v) {
  uint32_t largest = 0;
  CAR_UNROLL
  for (int i = 0; i < N; ++i) {
    uint32_t magnitude = bits_as<uint32_t>(v[i]) & 0x7FFFFFFF;
    largest = magnitude > largest ? magnitude : largest;
  }
  return largest;
}

// An infinite value saturates: it must not make its block's scale infinite.
CAR_DEVICE float finite_amax(uint32_t bits) {
  return bits_as<float>(bits == kInfinityBits ? bits - 1 : bits);
}

#ifdef CAR_HAS_FP8_CONVERSION
using ptx::fp8_pair, ptx::from_fp8_pair;
#else
// Before Ada there is no instruction for these.
CAR_DEVICE uint32_t fp8_code(float v) {
  constexpr uint32_t kLargest = 0x43E00000, kLeastNormal = 0x3C800000, kNan = 0x7F;
  const uint32_t bits = bits_as<uint32_t>(v), magnitude = bits & 0x7FFFFFFF;
  const uint32_t capped = magnitude < kLargest ? magnitude : kLargest;
  const uint32_t binade = (capped > kLeastNormal ? capped : kLeastNormal) & kInfinityBits;
  // A float that is 2^20 times as large counts in the format's steps, and the sum rounds to those.
  const uint32_t large = binade + (20 << 23);
  const float sum = ptx::add(bits_as<float>(capped), bits_as<float>(large));
  const uint32_t code = bits_as<uint32_t>(sum) - large + ((binade - kLeastNormal) >> 20);
  return magnitude > kInfinityBits ? kNan : code | (bits >> 31 << 7);
}

// As a float16, whose exponent has one bit more, a code is 256 times too small.
CAR_DEVICE float from_fp8(uint32_t code) {
  const uint32_t magnitude = code & 0x7F;
  const float small = ptx::from_float16_pair(uint16_t(magnitude << 7 | code >> 7 << 15))[0];
  return magnitude == 0x7F ? bits_as<float>(0x7FFFFFFFu) : ptx::multiply(small, 256.0f);
}

CAR_DEVICE uint32_t fp8_pair(float even, float odd) { return fp8_code(even) | fp8_code(odd) << 8; }

CAR_DEVICE Array<float, 2> from_fp8_pair(uint32_t pair) {
  return {{from_fp8(pair), from_fp8(pair >> 8)}};
}
#endif

// N bytes of e4m3.
template <int N>
CAR_DEVICE Word fp8_codes(const Array<float, N>& v) {
  Word codes{};
  CAR_UNROLL
  for (int i = 0; i < N; i += 4) {
    codes[i / 4] = fp8_pair(v[i], v[i + 1]) | fp8_pair(v[i + 2], v[i + 3]) << 16;
  }
  return codes;
}

CAR_DEVICE float dynamic_scale(float amax) { return ptx::divide(amax, kLargestFp8); }

CAR_DEVICE float over_scale(float v, float scale) {
  return scale == 0.0f ? 0.0f : ptx::divide(v, scale);
}

template <int N>
CAR_COLD Word fp8_codes_by_division(Array<float, N> v, float scale) {
  CAR_UNROLL
  for (int i = 0; i < N; ++i) v[i] = over_scale(v[i], scale);
  return fp8_codes(v);
}

// The codes of v / scale. A product with the rounded reciprocal, corrected once by its remainder,
// is the rounded quotient, as long as the remainder of every value with a code other than zero is
// in float32's range. The remainder is negated so that a zero keeps its sign.
template <int N>
CAR_DEVICE Word dynamic_fp8_codes(Array<float, N> v, float scale) {
  const bool zero = scale == 0.0f;
  const float divisor = zero ? 1.0f : scale;
  if (CAR_UNLIKELY(!(divisor >= 0x1p-60f && divisor <= 0x1p60f))) {
    return fp8_codes_by_division(v, scale);
  }
  const float inverse = ptx::reciprocal(divisor);
  CAR_UNROLL
  for (int i = 0; i < N; ++i) {
    const float near = ptx::multiply(v[i], inverse);
    v[i] = ptx::multiply_add(-ptx::multiply_add(near, divisor, -v[i]), inverse, near);
  }
  return zero ? Word{} : fp8_codes(v);
}

template <int N>
CAR_DEVICE Array<float, N> clamped(Array<float, N> v, float limit) {
  CAR_UNROLL
  for (int i = 0; i < N; ++i) v[i] = ptx::least(ptx::greatest(v[i], -limit), limit);
  return v;
}

// Adding 1.5 * 2^23 rounds to even, into the low bits. No code is -128.
template <int N>
CAR_DEVICE Word int8_codes(const Array<float, N>& v, float scale) {
  const Array<float, N> near = clamped(scaled(v, ptx::reciprocal(scale)), kLargestInt8);
  Word codes{};
  CAR_UNROLL
  for (int i = 0; i < N; ++i) {
    codes[i / 4] |= (bits_as<uint32_t>(ptx::add(near[i], 0x1.8p23f)) & 0xFF) << i % 4 * 8;
  }
  return scale >= kLeastNormalFloat ? codes : Word{};
}

// The biased exponent of the least power of two that is at least `v`, which is not NaN.
CAR_DEVICE uint32_t exponent_above(float v) { return (bits_as<uint32_t>(v) + 0x7FFFFF) >> 23; }

// One thread's codes, and the scale of the block that they belong to.
struct BlockCodes {
  Word codes;
  uint32_t scale;
};

template <int N>
CAR_DEVICE BlockCodes mxfp8_codes(const Array<float, N>& v, uint32_t amax_bits) {
  uint32_t exponent = exponent_above(dynamic_scale(finite_amax(amax_bits)));
  bool is_nan = amax_bits > kInfinityBits;
  float inverse = bits_as<float>(is_nan ? amax_bits : (254 - exponent) << 23);
  return {fp8_codes(scaled(v, inverse)), is_nan ? 0xFF : exponent};
}

// N nibbles of e2m1, the first in the lowest.
template <int N>
CAR_DEVICE uint32_t fp4_codes(const Array<float, N>& v) {
  uint32_t codes = 0;
#ifdef CAR_HAS_FP4_CONVERSION
  CAR_UNROLL
  for (int i = 0; i < N; i += 2) codes |= ptx::fp4_pair(v[i], v[i + 1]) << 4 * i;
#else
  // A magnitude's code is min(2a, a + 2, a/2 + 4, 7) rounded to even, and adding 2^23 inside each
  // FMA does that rounding once, into the low bits.
  constexpr float kRounder = 8388608.0f;
  CAR_UNROLL
  for (int i = N - 1; i >= 0; --i) {
    float a = ptx::magnitude(v[i]);
    float code =
        ptx::least(ptx::least(ptx::multiply_add(a, 2.0f, kRounder), ptx::add(a, kRounder + 2)),
                   ptx::least(ptx::multiply_add(a, 0.5f, kRounder + 4), kRounder + 7));
    codes = (codes << 1 | bits_as<uint32_t>(v[i]) >> 31) * 8 +
            (bits_as<uint32_t>(code) - bits_as<uint32_t>(kRounder));
  }
#endif
  return codes;
}

// No 32-bit word of FP4 codes is all negative zeros, which leaves the wire a word to mean
// "empty".
constexpr uint32_t kFp4NegativeZeros = 0x88888888;

// `gain` is the reciprocal of the tensor's scale.
template <int N>
CAR_DEVICE BlockCodes nvfp4_codes(const Array<float, N>& v, uint32_t amax_bits, float gain) {
  float wanted = ptx::divide(ptx::multiply(gain, finite_amax(amax_bits)), kLargestFp4);
  uint32_t scale = fp8_pair(wanted, 0.0f);
  float stored = from_fp8_pair(scale)[0];
  bool usable = stored > 0.0f;
  uint32_t codes = fp4_codes(scaled(v, ptx::divide(gain, usable ? stored : 1.0f)));
  if (!usable || codes == kFp4NegativeZeros >> (32 - 4 * N)) codes = 0;
  return {{{codes}}, scale};
}

template <int N>
CAR_DEVICE BlockCodes mxfp4_codes(const Array<float, N>& v, uint32_t amax_bits) {
  const uint32_t exponent = exponent_above(ptx::divide(finite_amax(amax_bits), kLargestFp4));
  const bool is_nan = amax_bits > kInfinityBits;
  uint32_t codes = fp4_codes(scaled(v, bits_as<float>((254 - exponent) << 23)));
  if (is_nan || codes == kFp4NegativeZeros >> (32 - 4 * N)) codes = 0;
  return {{{codes}}, is_nan ? 0xFF : exponent};
}

}  // namespace car
