// What the host tells the kernel that multiplies a few rows by weights.
#pragma once

#include "shared/params.h"

namespace car {

constexpr int kMaxProductWeights = 4;
constexpr int kRowsAtOnce = 8;  // that one instruction multiplies
constexpr int kMaxProductRows = 2 * kRowsAtOnce;
// A weight's depth is a multiple of the first, and its columns of the second.
constexpr int kProductDepthUnit = 64, kProductColumnUnit = kWordBytes / 2;
constexpr int kMaxProductSize = 1 << 20;  // of either
// The rest of a Hopper multiprocessor's 228 KiB leaves room for the blocks of an exchange.
constexpr int kProductStagesBytes = 204 << 10;

// What is fixed when a kernel is compiled. Its dynamic memory holds each warp's stages, and then
// the sums that a cluster's blocks send to this one.
struct ProductShape {
  int rows;
  int depth, columns;  // of the box of a weight that a warp takes at a time
  int warps;
  bool transposed;  // a weight is [columns, depth]

  CAR_SHARED_CODE constexpr int box_bytes() const { return 2 * depth * columns; }
  CAR_SHARED_CODE constexpr int stage_bytes() const { return box_bytes() + 2 * rows * depth; }
  CAR_SHARED_CODE constexpr int stages() const {
    return kProductStagesBytes / warps / stage_bytes();
  }
  CAR_SHARED_CODE constexpr int shared_bytes() const {
    return warps * stages() * stage_bytes() + rows * columns * 4;
  }
  constexpr bool operator==(const ProductShape&) const = default;
};

struct ProductParams {
  struct Weight {
    const char* values;
    char* out;
    uint32_t columns;
    uint32_t end;  // the first cluster of the next weight
  };

  const char* input;
  uint32_t rows, depth;
  uint32_t cluster_shift;
  bool next_is_ours;      // the next kernel is of the same call, and may start early
  bool follows_exchange;  // so that its weights are ready before its input is
  Weight weights[kMaxProductWeights];
};

struct ProductKernel {
  void (*function)(ProductParams);
  Dtype dtype;
  ProductShape shape;
};

}  // namespace car
