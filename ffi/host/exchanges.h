// What the host knows of each exchange. The algorithms are in device/exchange/.
#pragma once

#include <string_view>

#include "host/kernels.h"

namespace car {

// What one slot takes of a Lamport buffer.
struct SlotRoom {
  int rows = 0;
  int rows_per_rank = 0;
  int records = 0;  // finished rows
};

struct Exchange {
  std::string_view name;  // in stored programs
  Algorithm algorithm;
  bool sharded = false;  // this is the name's form for a sharded residual
  bool local = false;    // there are no other ranks

  bool multicast = false;  // the group must have it
  bool islands = false;    // the call must split the ranks in two
  bool staging = false;    // a slot also takes a row of a staging buffer

  bool owners = false;          // one rank adds a slot's rows, and ranks take turns
  bool owners_by_warp = false;  // in its lean kernels, a slot's parts may have different ones
  bool pipelined = false;       // rows go through rings, and a call that cannot is a two_shot
  bool fp8_wire = false;        // rows travel as FP8 packets
  bool low_latency = false;     // it has kernels for a few rows, which get thinner blocks
  bool squares = false;         // a slot is a row of a leaf, and only its sum of squares travels
  bool gradients = false;       // it can carry a norm's backward pass
  bool leaves = false;          // it can take several arrays
  SlotRoom room = {};
};

// Throws std::invalid_argument if there is none.
const Exchange& exchange_named(std::string_view name, bool sharded);

}  // namespace car
