// Data that waits in its owner's memory for peers to read it, signalled by flags.
//
// A block writes a row to its own staging buffer, meets at a barrier, and then releases a flag to
// the same block of each reader. A flag holds the epoch and the row's slot, so it only ever grows
// and is never reset. Staging buffers are not cleared, and are rewritten two calls later.
#pragma once

#include "device/stages/sources.cuh"
#include "device/transport/link.cuh"

namespace car {

template <class C>
class Staging {
  using T = typename C::T;

 public:
  static constexpr uint32_t kEveryone = kMaxWorld;

  CAR_DEVICE Staging(const Params& p, const Team<C>& team, Link<C>& link)
      : p_(p), team_(team), link_(link) {}

  // The whole block must call this.
  CAR_DEVICE void stage(int slot, uint32_t row, uint32_t reader) const {
    team_.each_part(row, [&](const Part<C>& part) {
      const typename C::Words words = load_source(p_, part);
      CAR_UNROLL
      for (int k = 0; k < C::K; ++k) {
        ptx::store_relaxed_if(part.valid(k) && !link_.failed(),
                              link_.workspace(link_.rank()) + offset(slot, part, k), words[k]);
      }
    });
    if (ptx::any_thread(link_.failed())) return;
    const uint32_t peer = ptx::thread();
    if (peer < link_.world() && (reader == kEveryone || reader == peer)) {
      // One fence on the path from the stores to the reader orders the two addresses.
      if (through_switch()) ptx::fence_aliases();
      ptx::store_release(flag(peer, link_.rank()), mark(slot));
    }
  }

  // The sum of every rank's staged row: in rank order, or in the switch's.
  CAR_DEVICE typename C::Words sum(int slot, const Part<C>& part) const {
    // A peer is at most one call ahead. Any other flag is old, even if the epoch has wrapped since.
    constexpr uint64_t kAhead = uint64_t{2} << kFlagEpochShift;
    const uint32_t sender = lane() < link_.world() ? lane() : 0;
    const uint64_t* theirs = flag(link_.rank(), sender);
    link_.wait([&] { return ptx::load_acquire(theirs) - mark(slot) >= kAhead; },
               [&] { return sender; });
    ptx::sync_warp();
    if (link_.failed()) return {};
    return through_switch() ? switch_sum(slot, part) : ordered_sum(slot, part);
  }

 private:
  CAR_DEVICE bool through_switch() const { return link_.multicast() && link_.multicast_view(); }

  CAR_DEVICE typename C::Words switch_sum(int slot, const Part<C>& part) const {
    typename C::Words words{};
    CAR_UNROLL
    for (int k = 0; k < C::K; ++k) {
      if (!part.valid(k)) continue;
      words[k] = ptx::multicast_sum<T>(link_.multicast_view() + offset(slot, part, k));
    }
    return words;
  }

  CAR_DEVICE typename C::Words ordered_sum(int slot, const Part<C>& part) const {
    constexpr int kWords = 8;
    typename C::Floats total = empty_sum<C>();
    CAR_NO_UNROLL
    for (uint32_t first = 0; first < link_.world(); first += kWords / C::K) {
      Array<Word, kWords> words;
      CAR_UNROLL
      for (int i = 0; i < kWords; ++i) {
        const uint32_t peer = first + i / C::K;
        words[i] = ptx::load_relaxed_if(peer < link_.world() && part.valid(i % C::K),
                                        link_.workspace(peer) + offset(slot, part, i % C::K));
      }
      CAR_UNROLL
      for (int i = 0; i < kWords; ++i) {
        if (first + i / C::K < link_.world()) accumulate(total[i % C::K], unpack<T>(words[i]));
      }
    }
    return pack_all<C>(total);
  }

  CAR_DEVICE uint32_t offset(int slot, const Part<C>& part, int k) const {
    return link_.staging() + slot * p_.peers.row_bytes + part.vector(k) * kWordBytes;
  }

  CAR_DEVICE uint64_t* flag(int reader, int sender) const {
    return &link_.control(reader)->flags[ptx::block()][sender];
  }

  CAR_DEVICE uint64_t mark(int slot) const { return (link_.epoch() << kFlagEpochShift) + slot + 1; }

  const Params& p_;
  const Team<C>& team_;
  Link<C>& link_;
};

}  // namespace car
