// Data that waits in its owner's memory for peers to read it, signalled by flags.
//
// A block writes a row to its own staging buffer, meets at a barrier, and then releases a flag to
// the same block of each reader. Staging buffers are not cleared, and are rewritten two calls
// later.
#pragma once

#include "device/stages/sources.cuh"
#include "device/transport/link.cuh"

namespace car {

class Staging {
 public:
  static constexpr uint32_t kEveryone = kMaxWorld;

  CAR_DEVICE Staging(const Params& p, const Team& team, Link& link)
      : p_(p), team_(team), link_(link) {}

  // The whole block must call this.
  CAR_DEVICE void stage(int slot, uint32_t row, uint32_t reader) const {
    team_.each_part(row, [&](const Part& part) {
      const Words words = load_source(p_, part);
      CAR_UNROLL
      for (int k = 0; k < K; ++k) {
        ptx::store_relaxed_if(part.valid(k) && !link_.failed(),
                              link_.workspace(link_.rank()) + offset(slot, part, k), words[k]);
      }
    });
    if (ptx::any_thread(link_.failed())) return;
    for (uint32_t peer = ptx::thread(); peer < kWorld; peer += kThreads) {
      if (reader != kEveryone && reader != peer) continue;
      // One fence on the path from the stores to the reader orders the two addresses.
      if (through_switch()) ptx::fence_aliases();
      ptx::store_release(link_.flag(peer, link_.rank()), link_.mark(slot + 1));
    }
  }

  // The sum of every rank's staged row: in rank order, or in the switch's.
  CAR_DEVICE Words sum(int slot, const Part& part) const {
    CAR_NO_UNROLL
    for (uint32_t first = 0; first < kWorld; first += kWarp) {
      const uint64_t* theirs = link_.flag(link_.rank(), watched(first));
      link_.wait([&] { return !link_.has_reached(ptx::load_acquire(theirs), slot + 1); },
                 [&] { return watched(first); });
    }
    ptx::sync_warp();
    if (link_.failed()) return {};
    return through_switch() ? switch_sum(slot, part) : ordered_sum(slot, part);
  }

 private:
  CAR_DEVICE bool through_switch() const { return link_.multicast_view(); }

  CAR_DEVICE Words switch_sum(int slot, const Part& part) const {
    Words words{};
    CAR_UNROLL
    for (int k = 0; k < K; ++k) {
      if (!part.valid(k)) continue;
      words[k] = ptx::multicast_sum<kSpec.dtype>(link_.multicast_view() + offset(slot, part, k));
    }
    return words;
  }

  CAR_DEVICE Words ordered_sum(int slot, const Part& part) const {
    constexpr int kWords = smaller<int>(kLightExchange && !ptx::kBlackwell ? 16 : 8, kWorld * K);
    Floats total = empty_sum();
    CAR_NO_UNROLL
    for (uint32_t first = 0; first < kWorld; first += kWords / K) {
      Array<Word, kWords> words;
      CAR_UNROLL
      for (int i = 0; i < kWords; ++i) {
        const uint32_t peer = first + i / K;
        words[i] = ptx::load_relaxed_if(peer < kWorld && part.valid(i % K),
                                        link_.workspace(peer) + offset(slot, part, i % K));
      }
      CAR_UNROLL
      for (int i = 0; i < kWords; ++i) {
        if (first + i / K < kWorld) accumulate(total[i % K], unpack(words[i]));
      }
    }
    return pack_all(total);
  }

  CAR_DEVICE uint32_t offset(int slot, const Part& part, int k) const {
    return link_.staging() + slot * kSpec.row_bytes + part.vector(k) * kWordBytes;
  }

  const Params& p_;
  const Team& team_;
  Link& link_;
};

}  // namespace car
