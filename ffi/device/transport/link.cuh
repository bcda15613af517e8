// One thread's view of a call's epoch, headers and waits.
//
// The invariant: no rank finishes call e before it has heard that every rank started call e. So a
// rank that writes into a peer's buffer e & 1 in call e + 2 knows that the peer has left call e.
//
// A call first sends every rank a header: its epoch and a fingerprint of the call. A warp's first
// wait also waits until all headers equal its own, and nothing derived from peers' data is stored
// before that. A warp whose wait gives up sends nothing more, and its sums are NaN.
#pragma once

#include "device/transport/failure.cuh"

namespace car {

// The rank that this lane watches, of the 32 from `first` on.
CAR_DEVICE uint32_t watched(uint32_t first) { return first + lane() < kWorld ? first + lane() : 0; }

class Link {
 public:
  CAR_DEVICE explicit Link(const Params& p) : peers_(&p.peers) {}

  CAR_DEVICE uint32_t rank() const { return own_rank(*peers_); }
  CAR_DEVICE char* multicast_view() const {
    return kSpec.multicast ? peers_->multicast_view : nullptr;
  }
  CAR_DEVICE bool failed() const { return failed_; }
  CAR_DEVICE bool rank_has_failed() const { return ptx::load_relaxed(&control(rank())->failure); }
  CAR_DEVICE Control* control(uint32_t rank) const { return control_of(*peers_, rank); }
  CAR_DEVICE char* workspace(uint32_t rank) const { return reinterpret_cast<char*>(control(rank)); }
  CAR_DEVICE uint64_t distance(uint32_t rank) const {
    return uint64_t(rank) * peers_->workspace_bytes;
  }

  // Offsets of this call's buffers in any workspace.
  CAR_DEVICE uint32_t lamport() const {
    return kControlBytes + (epoch_ & 1 ? peers_->lamport_bytes : 0);
  }
  CAR_DEVICE uint32_t staging() const {
    return staging_at(peers_->lamport_bytes) + (epoch_ & 1 ? peers_->staging_bytes : 0);
  }

  // A flag tells one block how far the same block of another rank has got. It holds the epoch above
  // a count, so it only ever grows and is never reset.
  CAR_DEVICE uint64_t* flag(int reader, int sender) const {
    return &control(reader)->flags[ptx::block() * kWorld + sender];
  }
  CAR_DEVICE uint64_t mark(int count) const { return (epoch_ << kFlagEpochShift) + count; }
  // A peer is at most one call ahead. Any other flag is old, even if the epoch has wrapped since.
  CAR_DEVICE bool has_reached(uint64_t flag, int count) const {
    return flag - mark(count) < uint64_t{2} << kFlagEpochShift;
  }

  // What a call finds as it starts.
  struct Start {
    Array<uint64_t, 2> counter_and_failure;
    uint32_t expected_epoch, partition;
  };

  // Apart from `open`, so that these loads can travel with others.
  CAR_DEVICE Start load_start() const {
    if (opened_) return {};
    Control* own = control(rank());
    return {ptx::load_relaxed_pair(&own->counter),
            ptx::load_part_if(announces(), &own->expected_epoch, 0),
            ptx::load_part_if(announces() && peers_->partition, peers_->partition,
                              peers_->expected_partition)};
  }

  // Takes the epoch and sends the headers. It does nothing after the first time.
  CAR_DEVICE void open(const Start& start) {
    if (opened_) return;
    opened_ = true;
    epoch_ = start.counter_and_failure[0] >> kEpochShift;
    failed_ = ptx::any_lane(start.counter_and_failure[1] != 0);
    if (!announces()) return;
    const bool misplaced = start.partition != peers_->expected_partition;
    if (CAR_UNLIKELY(failed_ || misplaced || start.expected_epoch != uint32_t(epoch_))) {
      // An earlier failure takes precedence, and the host may not have heard of it yet.
      const FailureKind kind = misplaced ? FailureKind::kMisplaced : FailureKind::kOverlapped;
      if (ptx::thread() == 0) report_failure(*peers_, kind, rank(), 0);
      return;
    }
    CAR_UNROLL
    for (uint32_t first = 0; first < kWorld; first += kThreads) {
      const uint32_t peer = first + ptx::thread();
      if (peer < kWorld) ptx::store_relaxed(&control(peer)->headers[epoch_ & 1][rank()], header());
    }
  }

  // Calls `missing` until it is false in every lane, or the deadline passes. `suspect` then names a
  // rank whose data it lacks. The whole warp must call this.
  template <class Missing, class Suspect>
  CAR_DEVICE void wait(Missing missing, Suspect suspect) {
    if (CAR_UNLIKELY(failed_)) return;
    const uint64_t* theirs = ptx::pinned(&control(rank())->headers[epoch_ & 1][watched(0)]);
    uint64_t since = 0;
    CAR_NO_UNROLL
    for (uint32_t polls = 1;; ++polls) {
      uint64_t seen = agreed_ ? header() : ptx::load_relaxed(theirs);
      CAR_UNROLL
      for (uint32_t first = kWarp; first < kWorld; first += kWarp) {
        if (!agreed_ && seen == header())
          seen = ptx::load_relaxed(theirs - lane() + watched(first));
      }
      const bool lacks_data = missing();
      if (!ptx::any_lane(lacks_data | (seen != header()))) break;
      if (CAR_UNLIKELY(polls % ptx::kPollsPerCheck == 0)) {
        since = check_long_wait(*peers_, lacks_data ? suspect() : 0, since);
        failed_ = since == kGaveUp;
        if (failed_) break;
      }
      ptx::pause();
    }
    agreed_ = true;
  }

  // A wait for the headers alone, after which this rank may write what peers read in the last call.
  // A warp that leaves it out must hear from one that has not.
  CAR_DEVICE void acquire_headers_if(bool wanted) {
    if (wanted) wait([] { return false; }, [] { return 0; });
    CAR_NO_UNROLL
    for (uint32_t first = 0; wanted && first < kWorld; first += kWarp) {
      ptx::load_acquire(&control(rank())->headers[epoch_ & 1][watched(first)]);
    }
    agreed_ = true;
  }

  // A barrier of a pipeline's block, after which all of it has failed if any has.
  CAR_DEVICE void meet_signaller() { failed_ = ptx::any_with_signaller(failed_); }

  // Adds this block's share of one epoch. All of its threads have read the counter by the barrier,
  // and the counter reaches the next epoch only once every block has been here.
  CAR_DEVICE void close() {
    ptx::sync_block();
    if (ptx::thread() != 0) return;
    const bool first = ptx::block() == 0;
    Control* own = control(rank());
    ptx::atomic_add(&own->counter, peers_->epoch_share + (first ? peers_->epoch_remainder : 0));
    ptx::store_if<4>(first, reinterpret_cast<char*>(&own->expected_epoch),
                     {{uint32_t(epoch_) + 1}});
  }

 private:
  CAR_DEVICE bool announces() const { return ptx::block() == 0 && ptx::thread() < kWorld; }
  CAR_DEVICE uint64_t header() const { return epoch_ << 32 | peers_->fingerprint; }

  const Peers* peers_;
  uint64_t epoch_ = 0;
  bool opened_ = false, agreed_ = false, failed_ = false;
};

}  // namespace car
