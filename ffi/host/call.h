// What is to be launched, and how much of a GPU it may take.
#pragma once

#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "host/exchanges.h"
#include "host/row_program.h"
#include "shared/params.h"

namespace car {

// `input` [rows, depth] times each of some weights [depth, columns]. It may have none.
struct Matmul {
  struct Weight {
    Tensor values, out;
    int columns;
  };

  Tensor input{};
  int rows = 0, depth = 0;
  int copies = 1;  // one for each rank of the launch, if their weights differ
  std::vector<Weight> weights;
  bool transposed = false;  // each weight is [columns, depth]
};

// The caller fills in the tensors and numbers of `params`, and for an exchange the addresses and
// rank of its `peers`. In `spec` it gives the dtype, the world, the options, and the operands that
// are wider than x. The launch adds which tensors are present, and its own shape.
struct Call {
  Params params{};
  Spec spec{.world = 1};
  const Exchange* exchange = nullptr;
  int64_t elements = 0;
  int64_t columns = 0;      // 0 for a flat array, which is cut into rows wherever suits the kernel
  int ranks = 1;            // in this launch
  int multiprocessors = 0;  // its budget, or 0 for all that its group may take
  bool aside = false;       // it runs on the side stream, and on that channel
  int scratch_rows = 0;
  uint64_t identity = 0;  // whatever else ranks must agree on, such as the shape
  // With several arrays, `elements` and `columns` are unused. So are tensors in `params`.
  std::vector<Leaf> leaves;
  uint32_t leaf_rows = 0;                         // of each, for a norm
  std::shared_ptr<const RowProgram> row_program;  // in the place of the named epilogue
  ProgramBuffers program_buffers{};
  Matmul first, next;
  std::span<const char> next_weight;  // of a matmul that is XLA's, to prefetch

  int element_bytes() const { return spec.element_bytes(); }
  int values_per_word() const { return spec.values_per_word(); }
};

struct Limits {
  int multiprocessors;  // that one rank's blocks may fill
  bool clusters;
  bool dependent_launch;
  int blocks_each = 8;  // the most on one multiprocessor
  // A matmul waits for no other rank, so it takes the whole GPU. 0 if that has no such kernels.
  int matmul_multiprocessors = 0;
};

}  // namespace car
