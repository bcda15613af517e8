// Quantises the norm as it is stored, and puts codes and scales where their layouts say.
#pragma once

#include "device/stages/codes.cuh"
#include "device/team.cuh"

namespace car {

constexpr int kTileRows = 128;
constexpr int kTileBytes = 512;

// Where a one-byte scale goes. Swizzled tiles are 128 rows of 4 scales.
CAR_DEVICE char* scale_byte(const Params& p, uint32_t row, uint32_t block) {
  if (!p.options.swizzled) return own(p.out_scales) + uint64_t(row) * p.scale_blocks + block;
  uint64_t tile = uint64_t(row >> 7) * ceil_div(p.scale_blocks, 4) + (block >> 2);
  uint32_t within = (row & 31) * 16 + (row >> 5 & 3) * 4 + (block & 3);
  return own(p.out_scales) + tile * kTileBytes + within;
}

CAR_DEVICE char* float_scale(const Params& p, uint32_t row, uint32_t block) {
  return own(p.out_scales) + (uint64_t(row) * p.scale_blocks + block) * 4;
}

// The whole grid zeroes the bytes of swizzled tiles that no row or block owns.
CAR_DEVICE void zero_scale_padding(const Params& p) {
  const uint64_t first = uint64_t(ptx::block()) * ptx::threads() + ptx::thread();
  const uint64_t stride = uint64_t(ptx::blocks()) * ptx::threads();
  const uint32_t rows = p.total_rows % kTileRows;
  CAR_NO_UNROLL
  for (uint64_t i = first; rows && i < ceil_div(p.scale_blocks, 4) * 32; i += stride) {
    // One word holds four scales of each of the rows r, r + 32, r + 64 and r + 96.
    const uint32_t r = i & 31;
    char* word = scale_byte(p, p.total_rows - rows + r, (i >> 5) * 4);
    ptx::store_if<kWordBytes>(r >= rows, word, {});
    CAR_UNROLL
    for (int quarter = 1; quarter < 4; ++quarter) {
      ptx::store_if<4>(r < rows && r + 32 * quarter >= rows, word + 4 * quarter, {});
    }
  }
  CAR_NO_UNROLL
  for (uint64_t row = first; p.scale_blocks % 4 && row < p.total_rows; row += stride) {
    CAR_NO_UNROLL
    for (uint32_t j = p.scale_blocks; j % 4; ++j) ptx::store_if<1>(true, scale_byte(p, row, j), {});
  }
}

template <class C>
CAR_DEVICE void store_fp8(const Params& p, const Part<C>& part, int k, Word codes) {
  store_masked<C, C::N>(part.template at<8>(p.out_quant, k), codes, part.left(k));
}

// Stores DynamicFP8 codes, and their scale if this vector is the first of `block`.
template <class C>
CAR_DEVICE void store_dynamic_fp8(const Params& p, const Part<C>& part, int k,
                                  const Values<typename C::T>& y, uint32_t amax_bits) {
  float scale = dynamic_scale(finite_amax(amax_bits));
  store_fp8(p, part, k, dynamic_fp8_codes(y, scale));
  const uint32_t block = part.column(k) >> p.scale_shift;
  ptx::store_if<4>(part.valid(k) && block << p.scale_shift == part.column(k),
                   float_scale(p, part.row, block), {{bits_as<uint32_t>(scale)}});
}

// Every quantiser whose block lies within one warp. All lanes must call it. `gain` is the
// reciprocal of the given scale.
template <class C>
CAR_DEVICE void quantize_in_warp(const Params& p, const Part<C>& part, const typename C::Floats& y,
                                 float gain) {
  constexpr int N = C::N;
  auto amax = [&](int k, uint32_t block) {
    return across_lanes<Largest>(largest_magnitude(y[k]), block / N);
  };
  auto store_scale = [&](int k, uint32_t block, uint32_t byte) {
    ptx::store_if<1>(part.valid(k) && lane() % (block / N) == 0,
                     scale_byte(p, part.row, part.vector(k) / (block / N)), {{byte}});
  };
  if (!kHas<C, kBlockScales | kDynamicScales> || p.options.quant == Quant::kFp8) {
    CAR_UNROLL
    for (int k = 0; k < C::K; ++k) store_fp8(p, part, k, fp8_codes(scaled(y[k], gain)));
  } else if (kHas<C, kBlockScales> && p.options.quant == Quant::kNvFp4) {
    CAR_UNROLL
    for (int k = 0; k < C::K; ++k) {
      BlockCodes q = nvfp4_codes(y[k], amax(k, 16), gain);
      store_masked<C, N / 2>(part.template at<4>(p.out_quant, k), q.codes, part.left(k));
      store_scale(k, 16, q.scale);
    }
  } else if (kHas<C, kBlockScales> && p.options.quant == Quant::kMxFp8) {
    CAR_UNROLL
    for (int k = 0; k < C::K; ++k) {
      BlockCodes q = mxfp8_codes(y[k], amax(k, 32));
      store_fp8(p, part, k, q.codes);
      store_scale(k, 32, q.scale);
    }
  } else if constexpr (kHas<C, kDynamicScales>) {
    CAR_UNROLL
    for (int k = 0; k < C::K; ++k)
      store_dynamic_fp8(p, part, k, y[k], amax(k, p.full_options.quant_block));
  }
}

// DynamicFP8 with blocks that ignore vectors and warps: a warp takes each from the stashed row.
CAR_DEVICE void quantize_any_blocks(const Params& p, uint32_t row, const float* y) {
  ptx::sync_block();
  char* codes = own(p.out_quant) + uint64_t(row) * p.columns;
  CAR_NO_UNROLL
  for (uint32_t j = ptx::thread() / kWarp; j < p.scale_blocks; j += ptx::threads() / kWarp) {
    const int first = j * p.full_options.quant_block + lane();
    const int end = j + 1 == p.scale_blocks ? p.columns : (j + 1) * p.full_options.quant_block;
    uint32_t amax = 0;
    CAR_NO_UNROLL
    for (int i = first; i < end; i += kWarp) {
      amax = Largest::of(amax, largest_magnitude<1>({{y[i]}}));
    }
    const float scale = dynamic_scale(finite_amax(across_lanes<Largest>(amax)));
    CAR_NO_UNROLL
    for (int i = first; i < end; i += kWarp) {
      ptx::store_if<1>(true, codes + i, {{fp8_pair(over_scale(y[i], scale), 0.0f)}});
    }
    ptx::store_if<4>(lane() == 0, float_scale(p, row, j), {{bits_as<uint32_t>(scale)}});
  }
  ptx::sync_block();
}

}  // namespace car
