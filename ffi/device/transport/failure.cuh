// Why a long wait should end, and telling everyone. None of this runs in a healthy, prompt call.
#pragma once

#include "device/team.cuh"
#include "shared/workspace_layout.h"

namespace car {

CAR_DEVICE uint32_t own_rank(const Peers& peers) { return peers.rank + rank_in_launch(); }

CAR_DEVICE Control* control_of(const Peers& peers, uint32_t rank) {
  return reinterpret_cast<Control*>(peers.workspaces + uint64_t(rank) * peers.workspace_bytes);
}

CAR_DEVICE Control* other_channel(const Peers& peers, Control* control) {
  const int64_t distance = side_channel_at(peers.workspace_bytes);
  char* at = reinterpret_cast<char*>(control) + (peers.control_at ? -distance : distance);
  return reinterpret_cast<Control*>(at);
}

// The first failure that a rank learns of sticks. If it found that one itself, it tells its peers
// and both channels, so that they need not wait out their own deadlines.
CAR_COLD void report_failure(const Peers& peers, FailureKind kind, int culprit,
                             uint32_t their_call) {
  const uint32_t rank = own_rank(peers);
  Control* control = control_of(peers, rank);
  const uint64_t epoch = ptx::load_relaxed(&control->counter) >> kEpochShift;
  Failure failure = Failure::of(kind, rank, culprit, epoch);
  if (uint64_t earlier = ptx::atomic_claim(&control->failure, failure.bits)) {
    if (earlier != failure.bits) their_call = 0;
    failure.bits = earlier;
  } else {
    CAR_NO_UNROLL
    for (uint32_t peer = 0; peer < kWorld; ++peer) {
      Control* theirs = control_of(peers, peer);
      if (peer != rank) ptx::store_relaxed(&theirs->failure, failure.bits);
      ptx::store_relaxed(&other_channel(peers, theirs)->failure, failure.bits);
    }
  }
  if (ptx::atomic_exchange(&control->host_told, 1) == 0) {
    HostPage::Report* report = &control->host->reports[rank];
    ptx::store_relaxed(&report->fingerprints, uint64_t(their_call) << 32 | peers.fingerprint);
    ptx::store_release(&report->failure, failure.bits);
  }
}

CAR_DEVICE bool should_give_up(const Peers& peers, int culprit, uint64_t waited_ns) {
  Control* control = control_of(peers, own_rank(peers));
  const uint32_t epoch = ptx::load_relaxed(&control->counter) >> kEpochShift;
  FailureKind kind = FailureKind::kStalled;
  uint32_t their_call = 0;
  CAR_NO_UNROLL
  for (int peer = kWorld - 1; peer >= 0 && kind != FailureKind::kDisagreed; --peer) {
    const uint64_t header = ptx::load_relaxed(&control->headers[epoch & 1][peer]);
    if (uint32_t(header >> 32) != epoch) {
      kind = FailureKind::kMissing;
      culprit = peer;
    } else if (uint32_t(header) != peers.fingerprint) {
      kind = FailureKind::kDisagreed;
      culprit = peer;
      their_call = uint32_t(header);
    }
  }
  if (kind != FailureKind::kDisagreed && waited_ns <= control->timeout_ns &&
      !ptx::load_relaxed(&control->failure)) {
    // Reading host memory crosses PCIe, so only a wait that is already long does it.
    if (waited_ns < 1'000'000 || !ptx::load_relaxed(&control->host->abort)) return false;
    kind = FailureKind::kAborted;
  }
  report_failure(peers, kind, culprit, their_call);
  return true;
}

constexpr uint64_t kGaveUp = ~uint64_t{0};

// A whole warp calls this now and then while it waits. `suspect` is a rank whose data this lane
// lacks, or 0, and `since` is 0 the first time. Returns the `since` for the next time, or kGaveUp.
CAR_COLD uint64_t check_long_wait(const Peers& peers, uint32_t suspect, uint64_t since) {
  suspect = across_lanes<Largest>(suspect);
  const uint64_t now = ptx::nanoseconds();
  if (since == 0) since = now;
  const bool give_up = lane() == 0 && should_give_up(peers, suspect, now - since);
  return ptx::any_lane(give_up) ? kGaveUp : since;
}

}  // namespace car
