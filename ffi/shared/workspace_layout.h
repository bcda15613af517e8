// One rank's workspace, as the host and the kernels both see it. It is two channels:
//
//   Control | Lamport buffers 0, 1 | staging buffers 0, 1
//
// The second is for calls on the side stream, so that any others may run at the same time. Call e
// of a channel uses the buffers e & 1, but a pipeline's rings take both staging buffers. Their
// places depend on the workspace's size alone.
#pragma once

#include "shared/params.h"

namespace car {

constexpr int kMaxBlocks = 1024;
// A call's blocks together add 1 << kEpochShift to the counter, so its high bits count calls.
constexpr int kEpochShift = 16;
// A flag holds the epoch above a row's slot. A buffer has fewer than 2^24 slots.
constexpr int kFlagEpochShift = 24;
constexpr int kMaxFlags = 24 * kMaxBlocks;
// A row of one word for each rank.
constexpr int kProofColumns = 8, kProofValues = kProofColumns * kMaxWorld;

enum class FailureKind : uint8_t {
  kNone,
  kMissing,     // the culprit never started the call
  kStalled,     // it started, but its data did not arrive
  kDisagreed,   // it started a different call
  kMisplaced,   // XLA runs the culprit's device as another partition than was connected
  kOverlapped,  // two of the culprit's calls ran at once
  kAborted,     // the host gave up
};

// A failure is one word, so that a single store tells a peer or the host of it.
struct Failure {
  uint64_t bits;

  static Failure of(FailureKind kind, int reporter, int culprit, uint64_t epoch) {
    return {epoch << 24 | uint64_t(kind) << 16 | uint64_t(reporter) << 8 | uint64_t(culprit)};
  }
  uint64_t epoch() const { return bits >> 24; }
  FailureKind kind() const { return FailureKind(bits >> 16 & 0xFF); }
  int reporter() const { return bits >> 8 & 0xFF; }
  int culprit() const { return bits & 0xFF; }
};

// Mapped host memory, one for each group in a process.
struct HostPage {
  struct Report {
    uint64_t failure;
    uint64_t fingerprints;  // the culprit's call in the high half, if known, and ours in the low
  };
  uint64_t abort;
  Report reports[kMaxWorld];
};

struct Control {
  alignas(128) uint64_t counter;
  uint64_t failure;  // sticky; beside the counter, so that one load reads both
  // One more than the last call's epoch. Two calls that ran at once leave it behind the counter.
  uint32_t expected_epoch;
  alignas(128) uint32_t host_told;
  uint64_t timeout_ns;
  HostPage* host;
  alignas(128) uint64_t headers[2][kMaxWorld];   // [parity][sender]: the epoch and a fingerprint
  alignas(128) uint16_t proof_in[kProofValues];  // bfloat16
  uint16_t proof_out[kProofValues];
  uint64_t flags[kMaxFlags];  // [block * W + sender]: how far it has got
};

constexpr uint32_t kControlBytes = 256 << 10;
static_assert(sizeof(Control) <= kControlBytes);

// What the Controls leave is shared out in 128 parts.
constexpr uint32_t parts(uint32_t workspace_bytes, uint32_t count) {
  return (workspace_bytes - 2 * kControlBytes) / 128 * count;
}

constexpr uint32_t lamport_bytes(uint32_t workspace_bytes, bool aside = false) {
  return parts(workspace_bytes, aside ? 2 : 35);
}

constexpr uint32_t staging_bytes(uint32_t workspace_bytes, bool aside = false) {
  return parts(workspace_bytes, aside ? 14 : 13);
}

constexpr uint32_t staging_at(uint32_t lamport_bytes) { return kControlBytes + 2 * lamport_bytes; }

constexpr uint32_t side_channel_at(uint32_t workspace_bytes) {
  return staging_at(lamport_bytes(workspace_bytes)) + 2 * staging_bytes(workspace_bytes);
}

}  // namespace car
