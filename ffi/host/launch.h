// From a call to its kernel launches: which kernels, what grid, how many pieces.
//
// All of it follows from the call and the group's limits, which are equal on every rank. Nothing is
// asked of the device, because ranks must agree on the grid and GPUs of one model differ.
#pragma once

#include <memory>
#include <optional>

#include "host/matmul.h"
#include "host/runtime.h"
#include "host/shapes.h"

namespace car {

class Launch {
 public:
  // Throws std::invalid_argument if the call cannot run within the limits.
  Launch(Call call, const Limits& limits, std::optional<Shape> shape = std::nullopt);

  std::vector<Kernel> kernels() const;
  // Compiles them if need be. See `kernels::load`.
  void load(const std::string& description) const;
  void run(void* stream) const;

  const Spec& spec() const { return kernel_.spec; }
  const runtime::Grid& grid() const { return grid_; }
  uint32_t fingerprint() const { return params_.peers.fingerprint; }
  bool aside() const { return params_.peers.control_at; }

 private:
  void set_leaves(Call& call, const Limits& limits);
  void launch_pieces(Params& p, void* stream) const;
  void cut_into_pieces(const Call& call, int row_vectors);
  void plan_prefetch(std::span<const char> weight);
  void plan_totals();
  void take_fingerprint(const Call& call);

  Params params_;
  std::shared_ptr<LeafParams> leaves_;  // all but its Params, if the call has several arrays
  ProgramBuffers program_buffers_;
  Kernel kernel_;
  std::optional<Kernel> totals_;  // follows it, in a backward call that has any
  MatmulLaunch first_, next_;
  runtime::Grid grid_{};
  int64_t slots_ = 0;
  int piece_slots_ = 0;
  int teams_per_block_ = 1;  // more for narrow rows
  int slots_per_row_ = 1;    // W if rows are shared out, where `first_row` counts rows of a share
};

// `second_island` has a bit for each of its ranks.
Islands islands_of(int world, uint32_t second_island);

}  // namespace car
