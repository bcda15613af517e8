// The workspaces as the stress program's kernels see them: slow, torn, and weakly ordered.
#pragma once

#include <cstdint>

namespace car::torn {

// Mistakes made on purpose, to show that a run can fail.
enum class Bug {
  kNone,
  kFlagWithoutRelease,
  kFlagWithoutAcquire,
  kOneStagingBuffer,
  kNoHeaders,
  kPollOnePart
};

// Call this once, before the first launch.
void install(const char* workspaces, uint32_t workspace_bytes, uint64_t seed, Bug bug);

// How many loads of a Lamport word found some of its parts there, and others not.
uint64_t partial_words();

}  // namespace car::torn
