// What device code derives from `kSpec`, which a kernel's source defines before it includes this.
#pragma once

#include "device/word.cuh"

// A kernel that has spilled registers is compiled again with this set. It changes no result, and
// nothing that a peer sees.
#ifndef CAR_SPILLED
#define CAR_SPILLED false
#endif

namespace car {

constexpr int kElementBytes = kSpec.element_bytes();
constexpr int N = kSpec.values_per_word();
constexpr int K = kSpec.vectors;
constexpr uint32_t kWorld = kSpec.world, kThreads = kSpec.threads, kCluster = kSpec.cluster;
constexpr uint32_t kScaleBlocks = kSpec.scale_blocks();
constexpr float kInverseColumns = kSpec.columns ? 1.0 / kSpec.columns : 0;

using Values = Array<float, N>;
using Words = Array<Word, K>;
using Floats = Array<Values, K>;

constexpr bool kNarrow = kSpec.rows == Rows::kNarrow;
constexpr bool kOneRow = kSpec.rows == Rows::kOne || kNarrow;
constexpr bool kGeneral = kSpec.rows == Rows::kGeneral;
constexpr bool kLeaves = kSpec.rows == Rows::kLeaves;
constexpr bool kRagged = kGeneral || kLeaves;  // a row may start or end inside a word
// Every thread of a team has K whole vectors in every row.
constexpr bool kCovered =
    !kRagged && !kNarrow && !kSpec.flat && kSpec.columns == kCluster * kThreads * K * N;
constexpr bool kExperts = kSpec.source != SourceKind::kPlain;
// Two ranks take one-shot at every size, and its polls leave them the most registers.
constexpr bool kTwoRanks = kSpec.one_shot && kWorld == 2;
// A short epilogue behind a lossless exchange also has registers to spare.
constexpr bool kLightExchange =
    (kSpec.one_shot || kSpec.lean || kSpec.multicast || kSpec.pipelined()) && kSpec.is_light() &&
    !kRagged && !CAR_SPILLED;
// Blocks that wait for no peer need not all be resident.
constexpr int kResidentBlocks = CAR_SPILLED && kWorld == 1 ? 1 : kSpec.resident / kThreads;

// A long message passes through the cache once, and must not push out the rows that are in flight.
// An exchange takes four vectors a thread only for a long one.
constexpr bool kStreams = kSpec.rows == Rows::kMany || (K == 4 && kSpec.one_shot);
// Serving batches take a kernel for many rows too. Between two ranks they fit the cache, if what is
// sent does not push the rest out.
constexpr bool kMayFitCache = kSpec.rows == Rows::kMany && kTwoRanks && !kExperts;
// Whether the residual is streamed, and x when it is read again. With a float32 residual, serving
// batches are faster if neither is.
constexpr bool kLoadsInputsOnce = kStreams && kSpec.residual != Stored::kWider;
constexpr bool kStoresResidualOnce = kLoadsInputsOnce && !kMayFitCache;

constexpr bool has(Stored stored) { return stored != Stored::kAbsent; }

}  // namespace car
