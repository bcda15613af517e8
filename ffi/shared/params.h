// What the host tells a kernel. One struct serves every instantiation.
#pragma once

#include <cstddef>
#include <cstdint>

#include "shared/epilogue_options.h"

#ifdef __CUDACC__
#define CAR_SHARED_CODE __host__ __device__
#else
#define CAR_SHARED_CODE
#endif

namespace car {

constexpr int kMaxWorld = 16;
constexpr uint32_t kWarp = 32;
constexpr int kWordBytes = 16;
constexpr uint32_t kSegmentBytes = kWarp * kWordBytes;
constexpr int kMaxCluster = 8;
// The widest float32 row that fits the shared memory of every supported GPU.
constexpr int kSharedRowColumns = 24576;
// On the FP8 wire, 512 values are 32 words of codes and a word of scales, padded to 128-byte lines.
constexpr int kPacketValues = 512;
constexpr int kPacketBytes = 640;
// One block adds up this many columns of the teams' totals: a cache line of each.
constexpr int kTotalsColumns = 32;

enum class Dtype : uint8_t { kBfloat16, kFloat16, kFloat32 };
enum class SourceKind : uint8_t { kPlain, kExpertSum, kExpertGather };
// Which halves of a sharded exchange run: the one that sums rows on their owners, the one that
// sends every rank the results, or both.
enum class Halves : uint8_t { kBoth, kScatter, kGather };
// Who holds the values that share a dynamic scale.
enum class ScaleScope : uint8_t { kLanes, kRow, kAny };

template <class A, class B>
CAR_SHARED_CODE constexpr A ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
CAR_SHARED_CODE constexpr A round_up(A a, B b) {
  return ceil_div(a, b) * b;
}

CAR_SHARED_CODE constexpr bool is_dynamic(Quant quant) {
  return quant == Quant::kDynamicFp8 || quant == Quant::kDynamicInt8;
}

CAR_SHARED_CODE constexpr bool is_fp4(Quant quant) {
  return quant == Quant::kNvFp4 || quant == Quant::kMxFp4;
}

// An operand or result, null if absent. When one launch runs every rank, each has a copy.
struct Tensor {
  char* data;
  uint64_t rank_stride;
};

struct Peers {
  char* workspaces;  // rank r's is at workspaces + r * workspace_bytes
  uint32_t workspace_bytes;
  uint32_t lamport_bytes;  // of one of the two buffers
  uint32_t rank;           // of the launch's first rank
  uint32_t world;
  uint32_t fingerprint;  // of everything about the call that ranks must agree on
  uint32_t row_bytes;    // between rows in a buffer
  uint32_t epoch_share;  // what each block adds to the epoch counter, and block 0 beyond that
  uint32_t epoch_remainder;
  const uint32_t* partition;  // XLA's id of this device, if there is a mesh
  uint32_t expected_partition;
  uint32_t area_bytes;    // between the stages of a two-shot exchange in a buffer
  uint32_t record_bytes;  // between finished rows, with a sharded residual
  uint32_t staging_bytes;
  bool multicast;
  bool owners_by_warp;             // a slot's parts may have different owners
  char* multicast_view;            // null makes unicast stand in for the switch
  uint32_t island_size;            // `world`, or half of it
  uint8_t by_island[kMaxWorld];    // the first island's ranks, then the second's
  uint8_t island_slot[kMaxWorld];  // the inverse of `by_island`
  uint32_t control_at;             // how far `workspaces` is into a workspace
  uint32_t lamport_at;             // from there to the buffers; only a pair's kernels read it
};

struct Experts {
  Tensor weights, count, indices, shared;
  uint32_t rows;  // of x, over all of its leading dimensions
  int k;
  bool float_weights;
};

// In a backward call, x is the norm's cotangent, `residual` is the residual's, and `out_residual`
// is their gradient at the norm's input. `scratch` has a row of each total for each team.
struct Backward {
  Tensor input;                 // of the norm, in the residual's dtype
  Tensor out_weight, out_bias;  // float32 totals over the rows
  uint32_t teams;

  CAR_SHARED_CODE int totals() const {
    return (out_weight.data != nullptr) + (out_bias.data != nullptr);
  }
};

// A row of `bias` for each expert. `ids` has the shape of an ExpertGather's indices.
struct ExpertBias {
  Tensor bias, ids;
  uint32_t experts;
};

// The weight of the product that follows the call. Block b of the launch asks for the b-th
// `block_bytes` of it to be brought into the L2 cache.
struct Prefetch {
  const char* data;
  uint32_t block_bytes;
};

// The fields that every call reads come first, so that they share constant-cache lines.
struct Params {
  Tensor x, residual, weight, out_residual, out_norm;  // a plain sum goes to `out_residual`
  uint32_t first_row;                                  // of this piece
  uint32_t total_rows;
  int rows;  // in this piece
  int columns;
  int last_columns;  // the last row of a flat array may be short
  int cluster_shift;
  float inverse_columns;
  CommonOptions options;
  bool next_is_ours;      // the next kernel is of the same call, and may start early
  uint8_t lane_shift;     // a narrow row has 1 << lane_shift lanes
  bool between_products;  // of the same call, with dependent launch
  bool prefetches;
  Peers peers;
  Tensor scale, out_quant, out_scales;
  uint32_t shard_rows, scale_blocks;
  ScaleScope scale_scope;
  SourceKind source;
  bool float_residual, float_weight, float_bias, float_pre_weight;
  uint8_t scale_shift;  // from a column to its DynamicFP8 scale, unless the scope is kAny
  // These are read last, when a miss would cost the most, so they share a line with the flags.
  FullOptions full_options;
  Prefetch prefetch;
  Experts experts;
  Tensor bias, pre_weight, scratch;
  Tensor eps;  // replaces `options.eps`, if present
  Backward backward;
  Tensor norm_bias;
  bool float_norm_bias;
  Halves halves;
  uint32_t run_rows;    // of a rank's share that lie together among all the rows
  uint32_t scale_rows;  // that have scales
  RareOptions rare;
  bool rare_scales;  // the quantiser or its layout needs the feature kRareScales
  ExpertBias expert_bias;
  Tensor ticket;  // which a start gives its finish
  Peers pair;     // the ranks' channel for those two

  CAR_SHARED_CODE bool has_float_scales() const {
    return is_dynamic(options.quant) && rare.tiles != Tiles::kPacked;
  }
};
static_assert(offsetof(Params, peers) == 128, "the fields that every call reads must fit");

constexpr int kMaxLeaves = 96;
// A search for a row's leaf misses the constant cache at each step, so the first rows are listed.
constexpr int kListedRows = 240;

// One of several arrays that share a launch. With every rank in the launch, each has a copy.
struct Leaf {
  char *x, *weight, *out;
  uint32_t columns;    // all of a flat one's elements
  uint32_t first_row;  // of those into which the flat ones are cut
};

// What a kernel for Rows::kLeaves is told.
struct LeafParams : Params {
  int leaf_count;
  uint32_t leaf_rows;  // of each, for a norm
  uint8_t leaf_of_row[kListedRows];
  Leaf leaves[kMaxLeaves];
};
static_assert(sizeof(LeafParams) <= 4096, "a kernel's parameters must fit");

}  // namespace car
