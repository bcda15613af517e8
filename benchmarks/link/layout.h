// Where the delayed link keeps its state, so that a kernel finds it from any workspace address.
//
//   workspaces, aligned to 4 GiB | a stamp for each of their words | the delay | x
#pragma once

#include "shared/basics.h"

namespace delayed {

constexpr int kMostRanks = 8;
constexpr uint32_t kWorkspaceBytes = 128 << 20;
constexpr uint64_t kStampsAt = uint64_t{kMostRanks} * kWorkspaceBytes;
constexpr uint64_t kDelayAt = kStampsAt + kStampsAt / 4;  // 32 bits, in nanoseconds
// An owner polls its own part of x with the others', and must find that it is in no workspace.
constexpr uint64_t kInputsAt = 2 * kStampsAt;
constexpr uint64_t kBytes = uint64_t{1} << 32;

// The stamp of a word that nobody has sent.
constexpr uint32_t kNever = 0xFFFFFFFF;

}  // namespace delayed
