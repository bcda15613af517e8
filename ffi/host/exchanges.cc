#include "host/exchanges.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace car {

// In instances/.
using AddKernels = void(KernelTable&);
AddKernels add_local_kernels, add_one_shot_kernels, add_pull_kernels, add_two_shot_kernels,
    add_switch_two_shot_kernels, add_fp8_wire_kernels, add_sharded_kernels, add_sharded_fp8_kernels,
    add_sharded_norm_kernels, add_start_kernels, add_finish_kernels;

namespace {

KernelTable from(AddKernels add) {
  KernelTable table;
  add(table);
  return table;
}

const std::vector<Exchange>& exchanges() {
  // XLA's threads may outlive static objects.
  static const auto& table = *new std::vector<Exchange>{
      // clang-format off
      {.name = "none", .local = true, .kernels = from(add_local_kernels)},
      {.name = "one_shot", .low_latency = true,
       .room = {.rows_per_rank = 1}, .kernels = from(add_one_shot_kernels)},
      {.name = "multicast_one_shot", .multicast = true, .low_latency = true,
       .room = {.rows_per_rank = 1}, .kernels = from(add_one_shot_kernels)},
      {.name = "one_shot_pull", .staging = true, .kernels = from(add_pull_kernels)},
      {.name = "two_shot", .owners = true, .owners_by_warp = true,
       .room = {.rows = 2}, .kernels = from(add_two_shot_kernels)},
      {.name = "multicast_two_shot", .multicast = true, .staging = true, .owners = true,
       .room = {.rows = 2}, .kernels = from(add_switch_two_shot_kernels)},
      {.name = "fp8_wire", .owners = true, .fp8_wire = true,
       .room = {.rows = 2}, .kernels = from(add_fp8_wire_kernels)},
      {.name = "fp8_wire_islands", .islands = true, .owners = true, .fp8_wire = true,
       .room = {.rows = 3}, .kernels = from(add_fp8_wire_kernels)},
      {.name = "two_shot", .sharded = true, .owners = true,
       .room = {.rows = 1, .records = 1}, .kernels = from(add_sharded_kernels)},
      {.name = "multicast_two_shot", .sharded = true, .multicast = true, .owners = true,
       .room = {.rows = 1, .records = 1}, .kernels = from(add_sharded_kernels)},
      {.name = "fp8_wire", .sharded = true, .owners = true, .fp8_wire = true,
       .room = {.rows = 1, .records = 1}, .kernels = from(add_sharded_fp8_kernels)},
      {.name = "squares", .squares = true,
       .room = {.rows_per_rank = 1}, .kernels = from(add_sharded_norm_kernels)},
      {.name = "start", .paired = true,
       .room = {.rows_per_rank = 1}, .kernels = from(add_start_kernels)},
      {.name = "finish", .paired = true,
       .room = {.rows_per_rank = 1}, .kernels = from(add_finish_kernels)},
      // clang-format on
  };
  return table;
}

}  // namespace

const Exchange& exchange_named(std::string_view name, bool sharded) {
  for (const Exchange& exchange : exchanges()) {
    if (exchange.name == name && exchange.sharded == sharded) return exchange;
  }
  throw std::invalid_argument("there is no exchange '" + std::string(name) + "'" +
                              (sharded ? " with a sharded residual" : ""));
}

const Kernel& totals_kernel() {
  const KernelTable& local = exchange_named("none", false).kernels;
  return *std::ranges::find(local, Pass::kTotals, [](const Kernel& k) { return k.key.pass; });
}

KernelTable all_kernels() {
  KernelTable all;
  for (const Exchange& exchange : exchanges()) {
    for (const Kernel& kernel : exchange.kernels) {
      if (!std::ranges::count(all, kernel.function, &Kernel::function)) all.push_back(kernel);
    }
  }
  return all;
}

}  // namespace car
