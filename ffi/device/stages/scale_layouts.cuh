// Where each scale goes. Every layout but the linear one moves groups of four bytes.
#pragma once

#include "device/vectors.cuh"

namespace car {

// Swizzled tiles are 128 rows of 4 scales.
constexpr int kTileRows = 128;
constexpr int kTileBytes = 512;

constexpr bool kRareTiles = kSpec.tiles != Tiles::kNone;

CAR_DEVICE uint32_t rare_tile_rows(const Params& p) {
  return kSpec.tiles == Tiles::kEightRows ? 8 : round_up(p.scale_rows, 4);
}

CAR_DEVICE char* in_rare_tile(const Params& p, uint32_t row, uint32_t group) {
  const uint32_t first = kSpec.tiles == Tiles::kEightRows ? row & ~7 : 0;
  const uint64_t tile = uint64_t(first) * ceil_div(kScaleBlocks, 4);
  return own(p.out_scales) + (tile + uint64_t(group) * rare_tile_rows(p) + (row - first)) * 4;
}

// The bytes from one group of a row's scales to the next.
CAR_DEVICE uint32_t scale_stride(const Params& p) {
  return kRareTiles ? rare_tile_rows(p) * 4 : kSpec.swizzled ? kTileBytes : 4;
}

CAR_DEVICE char* scale_byte(const Params& p, uint32_t row, uint32_t block) {
  if (kRareTiles) return in_rare_tile(p, row, block >> 2) + (block & 3);
  if (!kSpec.swizzled) return own(p.out_scales) + uint64_t(row) * kScaleBlocks + block;
  uint64_t tile = uint64_t(row >> 7) * ceil_div(kScaleBlocks, 4) + (block >> 2);
  uint32_t within = (row & 31) * 16 + (row >> 5 & 3) * 4 + (block & 3);
  return own(p.out_scales) + tile * kTileBytes + within;
}

CAR_DEVICE char* float_scale(const Params& p, uint32_t row, uint32_t block) {
  if (kRareTiles) return in_rare_tile(p, row, block);
  return own(p.out_scales) + (uint64_t(row) * kScaleBlocks + block) * 4;
}

// The whole grid zeroes the bytes of tiles that no row or block owns.
CAR_DEVICE void zero_scale_padding(const Params& p) {
  const uint64_t first = uint64_t(ptx::block()) * kThreads + ptx::thread();
  const uint64_t stride = uint64_t(ptx::blocks()) * kThreads;
  const bool floats = kRareTiles && kSpec.float_scales();
  const uint32_t groups = floats ? kScaleBlocks : ceil_div(kScaleBlocks, 4);
  if (kRareTiles) {
    const uint32_t missing = -p.scale_rows % (kSpec.tiles == Tiles::kEightRows ? 8 : 4);
    CAR_NO_UNROLL
    for (uint64_t i = first; missing && i < uint64_t(groups) * 8; i += stride) {
      ptx::store_if<4>((i & 7) < missing, in_rare_tile(p, p.scale_rows + (i & 7), i >> 3), {});
    }
  } else {
    const uint32_t rows = p.scale_rows % kTileRows;
    CAR_NO_UNROLL
    for (uint64_t i = first; rows && i < groups * 32; i += stride) {
      // One word holds four scales of each of the rows r, r + 32, r + 64 and r + 96.
      const uint32_t r = i & 31;
      char* word = scale_byte(p, p.scale_rows - rows + r, (i >> 5) * 4);
      ptx::store_if<kWordBytes>(r >= rows, word, {});
      CAR_UNROLL
      for (int quarter = 1; quarter < 4; ++quarter) {
        ptx::store_if<4>(r < rows && r + 32 * quarter >= rows, word + 4 * quarter, {});
      }
    }
  }
  CAR_NO_UNROLL
  for (uint64_t row = first; !floats && kScaleBlocks % 4 && row < p.scale_rows; row += stride) {
    CAR_NO_UNROLL
    for (uint32_t j = kScaleBlocks; j % 4; ++j) {
      ptx::store_if<1>(true, scale_byte(p, row, j), {});
    }
  }
}

}  // namespace car
