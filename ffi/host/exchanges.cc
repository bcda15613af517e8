#include "host/exchanges.h"

#include <stdexcept>
#include <string>

namespace car {
namespace {

constexpr Algorithm kOneShot{"one_shot", "OneShot"}, kFp8Wire{"fp8_wire", "Fp8Wire"};
constexpr Algorithm kSharded{"sharded", "Sharded"};

constexpr Exchange kExchanges[] = {
    // clang-format off
    {.name = "none", .algorithm = {"local", "Local"}, .local = true, .gradients = true},
    {.name = "one_shot", .algorithm = kOneShot,
     .low_latency = true, .gradients = true, .leaves = true, .room = {.rows_per_rank = 1}},
    {.name = "multicast_one_shot", .algorithm = kOneShot,
     .multicast = true, .low_latency = true, .room = {.rows_per_rank = 1}},
    {.name = "one_shot_pull", .algorithm = {"one_shot_pull", "OneShotPull"}, .staging = true},
    {.name = "two_shot", .algorithm = {"two_shot", "TwoShot"},
     .owners = true, .owners_by_warp = true, .gradients = true, .leaves = true, .room = {.rows = 2}},
    {.name = "pipelined", .pipelined = true},
    {.name = "multicast_pipelined", .multicast = true, .pipelined = true},
    {.name = "multicast_two_shot", .algorithm = {"two_shot", "SwitchTwoShot"},
     .multicast = true, .staging = true, .owners = true, .room = {.rows = 2}},
    {.name = "fp8_wire", .algorithm = kFp8Wire,
     .owners = true, .fp8_wire = true, .room = {.rows = 2}},
    {.name = "fp8_wire_islands", .algorithm = kFp8Wire,
     .islands = true, .owners = true, .fp8_wire = true, .room = {.rows = 3}},
    {.name = "two_shot", .algorithm = kSharded,
     .sharded = true, .owners = true, .room = {.rows = 1, .records = 1}},
    {.name = "pipelined", .sharded = true, .pipelined = true},
    {.name = "multicast_pipelined", .sharded = true, .multicast = true, .pipelined = true},
    {.name = "multicast_two_shot", .algorithm = kSharded,
     .sharded = true, .multicast = true, .owners = true, .room = {.rows = 1, .records = 1}},
    {.name = "fp8_wire", .algorithm = {"sharded_fp8", "ShardedFp8"},
     .sharded = true, .owners = true, .fp8_wire = true, .room = {.rows = 1, .records = 1}},
    {.name = "squares", .squares = true, .leaves = true, .room = {.rows_per_rank = 1}},
    // clang-format on
};

}  // namespace

const Exchange& exchange_named(std::string_view name, bool sharded) {
  for (const Exchange& exchange : kExchanges) {
    if (exchange.name == name && exchange.sharded == sharded) return exchange;
  }
  throw std::invalid_argument("there is no exchange '" + std::string(name) + "'" +
                              (sharded ? " with a sharded residual" : ""));
}

}  // namespace car
