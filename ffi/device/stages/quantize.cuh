// Quantises the norm as it is stored, and puts codes and scales where their layouts say.
#pragma once

#include "device/stages/codes.cuh"
#include "device/stages/scale_layouts.cuh"
#include "device/team.cuh"

namespace car {

CAR_DEVICE void store_codes(const Params& p, const Part& part, int k, Word codes) {
  constexpr int kBits = kSpec.fp4() ? 4 : 8;
  store_masked<N * kBits / 8>(part.at<kBits>(p.out_quant, k), codes, part.left(k));
}

// The bits of a dynamic quantiser's float32 scale.
CAR_DEVICE uint32_t bounded_scale(const Params& p, uint32_t amax_bits) {
  // Comparisons keep a NaN.
  float amax = finite_amax(amax_bits);
  if (kSpec.has_max_abs && amax > p.max_abs) amax = p.max_abs;
  float scale = ptx::divide(amax, kSpec.quant == Quant::kDynamicInt8 ? kLargestInt8 : kLargestFp8);
  if (kSpec.has_min_scale && scale < p.min_scale) scale = p.min_scale;
  const bool rounds = kSpec.power_of_two && amax_bits <= kInfinityBits;
  return rounds ? exponent_above(scale) << 23 : bits_as<uint32_t>(scale);
}

// The codes of a quantiser that has blocks. It stores their scale if `first`.
CAR_DEVICE Word block_codes(const Params& p, Values y, uint32_t amax_bits, float gain, uint32_t row,
                            uint32_t block, bool first) {
  BlockCodes q;
  if constexpr (kSpec.dynamic()) {
    q.scale = bounded_scale(p, amax_bits);
    const float scale = bits_as<float>(q.scale);
    // Under a ceiling, a quotient could leave float32's range.
    if constexpr (kSpec.has_max_abs) y = clamped(y, ptx::multiply(scale, 2 * kLargestFp8));
    q.codes =
        kSpec.quant == Quant::kDynamicInt8 ? int8_codes(y, scale) : dynamic_fp8_codes(y, scale);
    if constexpr (kSpec.float_scales()) {
      ptx::store_if<4>(first, float_scale(p, row, block), {{q.scale}});
      return q.codes;
    }
    q.scale >>= 23;
  } else if constexpr (kSpec.quant == Quant::kNvFp4) {
    q = nvfp4_codes(y, amax_bits, gain);
  } else if constexpr (kSpec.quant == Quant::kMxFp8) {
    q = mxfp8_codes(y, amax_bits);
  } else {
    q = mxfp4_codes(y, amax_bits);
  }
  ptx::store_if<1>(first, scale_byte(p, row, block), {{q.scale}});
  return q.codes;
}

// Stores a vector's codes, and their scale if it is the first of its block.
CAR_DEVICE void store_block(const Params& p, const Part& part, int k, const Values& y,
                            uint32_t amax_bits, float gain) {
  constexpr uint32_t kBlock = kSpec.has_scales() ? kSpec.quant_block : 1;
  const uint32_t block = kSpec.scale_scope() == ScaleScope::kRow ? 0 : part.column(k) / kBlock;
  const bool first = part.valid(k) && block * kBlock == part.column(k);
  store_codes(p, part, k, block_codes(p, y, amax_bits, gain, part.row, block, first));
}

// Every quantiser whose block lies within one warp. All lanes must call it. `gain` is the
// reciprocal of the given scale.
CAR_DEVICE void quantize_in_warp(const Params& p, const Part& part, const Floats& y, float gain) {
  CAR_UNROLL
  for (int k = 0; k < K; ++k) {
    if constexpr (kSpec.has_scales()) {
      const uint32_t amax = across_lanes<Largest>(largest_magnitude(y[k]), kSpec.quant_block / N);
      store_block(p, part, k, y[k], amax, gain);
    } else {
      store_codes(p, part, k, fp8_codes(scaled(y[k], gain)));
    }
  }
}

// Dynamic blocks that ignore vectors and warps: a warp takes each from the stashed row.
CAR_DEVICE void quantize_any_blocks(const Params& p, uint32_t row, const float* y) {
  ptx::sync_block();
  char* codes = own(p.out_quant) + uint64_t(row) * kSpec.columns;
  CAR_NO_UNROLL
  for (uint32_t j = ptx::thread() / kWarp; j < kScaleBlocks; j += kThreads / kWarp) {
    const int first = j * kSpec.quant_block + lane();
    const int end = j + 1 == kScaleBlocks ? kSpec.columns : (j + 1) * kSpec.quant_block;
    uint32_t amax = 0;
    CAR_NO_UNROLL
    for (int i = first; i < end; i += kWarp) {
      amax = Largest::of(amax, largest_magnitude<1>({{y[i]}}));
    }
    amax = across_lanes<Largest>(amax);
    CAR_NO_UNROLL
    for (int i = first; i < end; i += kWarp) {
      const bool stores = i == first && lane() == 0;
      ptx::store_if<1>(true, codes + i, block_codes(p, {{y[i]}}, amax, 0.0f, row, j, stores));
    }
  }
  ptx::sync_block();
}

}  // namespace car
