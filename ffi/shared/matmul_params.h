// What the host tells the kernel that multiplies a few rows by weights.
#pragma once

#include "shared/params.h"

namespace car {

constexpr int kMaxMatmulWeights = 4;
constexpr int kRowsAtOnce = 8;  // that one instruction multiplies
constexpr int kMaxMatmulRows = 2 * kRowsAtOnce;
// A weight's depth is a multiple of the first, and its columns of the second.
constexpr int kMatmulDepthUnit = 64, kMatmulColumnUnit = kWordBytes / 2;
constexpr int kMaxMatmulSize = 1 << 20;  // of either
// The rest of a Hopper multiprocessor's 228 KiB leaves room for the blocks of an exchange.
constexpr int kMatmulStagesBytes = 204 << 10;

// A matmul's dynamic memory holds each warp's stages, and then the sums that a cluster's blocks
// send to this one.
struct MatmulMemory {
  int box_bytes, stage_bytes, stages, bytes;

  constexpr explicit MatmulMemory(const Spec& s)
      : box_bytes(2 * s.box_depth * s.box_columns),
        stage_bytes(box_bytes + 2 * s.box_rows * s.box_depth),
        stages(kMatmulStagesBytes / (s.threads / kWarp) / stage_bytes),
        bytes(s.threads / kWarp * stages * stage_bytes + s.box_rows * s.box_columns * 4) {}
};
constexpr int kMostMatmulBytes = kMatmulStagesBytes + kMaxMatmulRows * 128 * 4;

struct MatmulParams {
  struct Weight {
    const char* values;
    char* out;
    uint32_t columns;
    uint32_t end;  // the first cluster of the next weight
  };

  const char* input;
  uint32_t rows, depth;
  bool next_is_ours;  // the next kernel is of the same call, and may start early
  Weight weights[kMaxMatmulWeights];
};

}  // namespace car
