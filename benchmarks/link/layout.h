// Where the delayed link keeps its state, so that a kernel finds it from any workspace address.
//
//   workspaces, aligned to their total size | a stamp for each of their words | the delay
#pragma once

#include <cstddef>
#include <cstdint>

namespace delayed {

constexpr int kMostRanks = 8;
constexpr uint32_t kWorkspaceBytes = 128 << 20;
constexpr size_t kStampsAt = size_t{kMostRanks} * kWorkspaceBytes;
constexpr size_t kDelayAt = kStampsAt + kStampsAt / 4;  // 32 bits, in nanoseconds
constexpr size_t kBytes = kDelayAt + 4;

// The stamp of a word that nobody has sent.
constexpr uint32_t kNever = 0xFFFFFFFF;

}  // namespace delayed
