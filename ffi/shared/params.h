// What the host tells a kernel at each launch. Its constants are in spec.h.
#pragma once

#include "shared/row_types.h"
#include "shared/spec.h"

namespace car {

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
  uint32_t fingerprint;    // of everything about the call that ranks must agree on
  uint32_t epoch_share;    // what each block adds to the epoch counter, and block 0 beyond that
  uint32_t epoch_remainder;
  const uint32_t* partition;  // XLA's id of this device, if there is a mesh
  uint32_t expected_partition;
  uint32_t area_bytes;   // between the stages of a two-shot exchange in a buffer
  char* multicast_view;  // null makes unicast stand in for the switch
  uint32_t staging_bytes;
  uint32_t control_at;  // how far `workspaces` is into a workspace
};

struct Islands {
  uint8_t ranks[kMaxIslandsWorld];   // the first island's, then the second's
  uint8_t places[kMaxIslandsWorld];  // the inverse of `ranks`
};

struct Experts {
  Tensor weights, count, indices, shared;
  Tensor bias, ids;  // a row of `bias` for each expert; `ids` has the shape of `indices`
  uint32_t rows;     // of x, over all of its leading dimensions
  uint32_t bias_rows;
};

// Float32 totals of each column over the rows. `scratch` has a row of each for each team.
struct TotalBuffers {
  Tensor results[kMaxTotals];
  uint32_t teams;
};

// The weight of the matmul that follows the call. Block b of the launch asks for the b-th
// `block_bytes` of it to be brought into the L2 cache.
struct Prefetch {
  const char* data;
  uint32_t block_bytes;
};

// Each line of the constant cache is a miss, so the fields that most calls read come first.
struct Params {
  Tensor x, residual, weight, out_residual, out_norm;  // a plain sum goes to `out_residual`
  uint32_t first_row;                                  // of this piece
  int rows;                                            // in this piece
  float eps, weight_offset;
  bool next_is_ours;     // the next kernel is of the same call, and may start early
  bool between_matmuls;  // of the same call, with dependent launch
  bool owners_by_warp;   // a slot's parts may have different owners
  uint32_t total_rows;
  Peers peers;
  Tensor scale, out_quant, out_scales;
  uint32_t scale_rows;       // that have scales
  float min_scale, max_abs;  // bound a dynamic scale, and the magnitude behind it
  int last_columns;          // of a flat array
  Tensor bias, pre_weight, norm_bias;
  Tensor eps_operand;
  Prefetch prefetch;
  uint32_t shard_rows;
  uint32_t run_rows;  // of a rank's share that lie together among all the rows
  Experts experts;
  Tensor scratch;
  // With this, x is the norm's cotangent, `residual` is the residual's, and `out_residual` is their
  // gradient at the norm's input. That has the dtype of `out_residual`.
  Tensor norm_input;
  TotalBuffers totals;
  Islands islands;
};

// Row r of the call reads its row r / repeats % rows.
struct ProgramInput {
  Tensor tensor;
  uint32_t repeats, rows;
};

struct ProgramBuffers {
  Tensor results[kMaxProgramResults];
  ProgramInput inputs[kMaxProgramInputs];
  int record_bytes[kMaxProgramResults];  // of a row of each result, or 0 unless it is gathered
};

// What the kernel of a row program is told.
struct ProgramParams : Params, ProgramBuffers {};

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
