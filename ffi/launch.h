// From a call to its kernel launches: which instantiation, what grid, how many pieces.
//
// All of it follows from the call and the group's limits, which are equal on every rank. Nothing is
// asked of the device, because ranks must agree on the grid and GPUs of one model differ.
#pragma once

#include <optional>

#include "params.h"
#include "runtime.h"

namespace car {

// The caller fills in the tensors and options of `params`, and for an exchange the addresses, rank,
// world and islands of its `peers`.
struct Call {
  Params params{};
  Dtype dtype = Dtype::kBfloat16;
  ExchangeKind exchange = ExchangeKind::kNone;
  int64_t elements = 0;
  int64_t columns = 0;  // 0 for a flat array, which is cut into rows wherever suits the kernel
  int ranks = 1;        // in this launch
  int scratch_rows = 0;
  uint64_t identity = 0;  // whatever else ranks must agree on, such as the shape
};

struct Limits {
  int multiprocessors;  // that one rank's blocks may fill
  bool clusters;
  bool dependent_launch;
  int blocks_each = 8;  // the most on one multiprocessor
};

// How threads cover a row. Benchmarks pass their own to sweep it.
struct Shape {
  int vectors;  // for each thread: 1, 2 or 4
  int cluster;
};

class Launch {
 public:
  // Throws std::invalid_argument if the call cannot run within the limits.
  Launch(const Call& call, const Limits& limits, std::optional<Shape> shape = std::nullopt);

  void run(void* stream) const;

  const runtime::Grid& grid() const { return grid_; }
  uint32_t fingerprint() const { return params_.peers.fingerprint; }

 private:
  void cut_into_pieces(const Call& call, int row_vectors);
  void take_fingerprint(const Call& call);

  Params params_;
  const Kernel* kernel_ = nullptr;
  runtime::Grid grid_{};
  int64_t slots_ = 0;
  int piece_slots_ = 0;
  int slots_per_row_ = 1;  // W with a sharded residual, where `first_row` counts rows of a share
};

constexpr int element_bytes(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

// Sets the island tables. `second_island` has a bit for each of its ranks, and is 0 for one island.
void set_islands(Peers& peers, uint32_t second_island);

}  // namespace car
