// Data that peers write into a block's ring, with one signal for each step and nothing to clear.
//
// A block has one warp beyond its team, the signaller, and the two meet before every step. The
// signaller comes to meeting t once every peer has come to t - 1, and then tells them of its own.
// So a signal says both that rows have been written and that older ones have been read, and the
// team never waits for a fence. Before meeting 0 all ranks' headers must agree: they have then
// left the last call, so the rings take both staging buffers.
#pragma once

#include "device/transport/link.cuh"
#include "shared/pipeline.h"

namespace car {

constexpr Pipeline kPipeline(kSpec);

class Rings {
 public:
  CAR_DEVICE Rings(const Params& p, Link& link)
      : link_(link),
        rank_(link.rank()),
        first_(link.workspace(0) + staging_at(p.peers.lamport_bytes) +
               ptx::block() * kPipeline.block_bytes()) {}

  CAR_DEVICE uint32_t rank() const { return rank_; }

  // Going round the ranks from this one, the peer that comes after `between` others. `before` is
  // its own inverse.
  CAR_DEVICE uint32_t after(uint32_t between) const { return wrapped(rank_ + 1 + between); }
  CAR_DEVICE uint32_t before(uint32_t between) const {
    return wrapped(rank_ + kWorld - 1 - between);
  }

  // Where `before(between)` puts one of its reads of the row `index`.
  CAR_DEVICE const char* inbox(uint32_t index, uint32_t between, int read) const {
    return first_ + link_.distance(rank_) +
           offset(index, kSpec.multicast ? before(between) : between, read);
  }

  // The same place of `after(between)`.
  CAR_DEVICE char* outbox(uint32_t index, uint32_t between, int read) const {
    return first_ + link_.distance(after(between)) +
           offset(index, kSpec.multicast ? rank_ : between, read);
  }

  // That place on every rank at once, or null if there is no switch for that.
  CAR_DEVICE char* all_outboxes(uint32_t index, int read) const {
    char* view = link_.multicast_view();
    return view ? view + (first_ - link_.workspace(0)) + offset(index, rank_, read) : nullptr;
  }

  // After a failure the team must neither read its ring nor write to a peer's.
  CAR_DEVICE bool failed() const { return link_.failed(); }

  CAR_DEVICE static bool signals() { return ptx::thread() >= kThreads; }

  // The whole block calls this, and its team runs `work(round)`. The block has `rows` of each
  // share. Team and signaller meet at one instruction, since compute-sanitizer refuses two.
  template <class Work>
  CAR_DEVICE void each_round(int rows, Work work) {
    auto is_told = [&](int step) {
      return step > 0 && (step - 1) * kPipeline.step < rows + kPipeline.writing_lag();
    };
    link_.acquire_headers_if(signals());
    CAR_NO_UNROLL
    for (int round = 0; round < rows + kPipeline.last_lag();) {
      const int step = uint32_t(round) / kPipeline.step;
      if (signals() && is_told(step - 1)) await(step - 1);
      link_.meet_signaller();
      if (signals()) {
        if (is_told(step) && !failed()) tell(step);
        round += kPipeline.step;
        continue;
      }
      do work(round);
      while (uint32_t(++round) % kPipeline.step);
    }
  }

 private:
  CAR_DEVICE static uint32_t wrapped(uint32_t rank) {
    return is_power_of_two(kWorld) ? rank % kWorld : rank - (rank >= kWorld) * kWorld;
  }

  CAR_DEVICE static uint32_t offset(uint32_t index, uint32_t sender, int read) {
    const uint32_t place = index % kPipeline.ring * kPipeline.places + sender;
    return (place * kPipeline.peer_reads + read) * kPipeline.read_bytes;
  }

  CAR_DEVICE void tell(int step) const {
    if constexpr (kSpec.multicast) ptx::fence_aliases();
    CAR_NO_UNROLL
    for (uint32_t between = lane(); between < kWorld - 1; between += kWarp) {
      ptx::store_release(link_.flag(after(between), rank_), link_.mark(step));
    }
  }

  CAR_DEVICE void await(int step) const {
    CAR_NO_UNROLL
    for (uint32_t first = 0; first < kWorld - 1; first += kWarp) {
      const uint32_t peer = before(first + lane() < kWorld - 1 ? first + lane() : 0);
      const uint64_t* flag = link_.flag(rank_, peer);
      // An acquiring load empties the multiprocessor's cache, so only the last one is such.
      link_.wait([&] { return !link_.has_reached(ptx::load_relaxed(flag), step); },
                 [&] { return peer; });
      ptx::load_acquire(flag);
    }
    if constexpr (kSpec.multicast) ptx::fence_aliases();
  }

  Link& link_;
  const uint32_t rank_;
  char* const first_;
};

}  // namespace car
