// The second kernel of a call with totals: step 3 of stages/totals.cuh.
#pragma once

#include "device/stages/totals.cuh"

namespace car {

// A block takes kTotalsColumns of one total. Each few lanes add every so many teams' totals.
CAR_DEVICE void totals(const Params& p) {
  constexpr uint32_t kLanes = kTotalsColumns / 4, kWarps = kThreads / kWarp, kInFlight = 8;
  auto& by_warp = ptx::block_memory<Array<Array<Quad, kLanes>, kWarps>>();
  ptx::wait_for_earlier_kernels();
  if (p.next_is_ours) ptx::let_next_kernel_start();

  const uint32_t blocks = ceil_div(kSpec.columns, kTotalsColumns), which = ptx::block() / blocks;
  const uint32_t column = ptx::block() % blocks * kTotalsColumns + ptx::thread() % kLanes * 4;
  const bool valid = int(column) < kSpec.columns;
  Quad total{};
  CAR_NO_UNROLL
  for (uint32_t first = 0; first < p.totals.teams; first += kInFlight * kThreads / kLanes) {
    Array<Word, kInFlight> words;
    CAR_UNROLL
    for (uint32_t i = 0; i < kInFlight; ++i) {
      const uint32_t team = first + (i * kThreads + ptx::thread()) / kLanes;
      words[i] = ptx::load_if(valid && team < p.totals.teams, team_total(p, which, team, column));
    }
    CAR_UNROLL
    for (uint32_t i = 0; i < kInFlight; ++i) accumulate(total, bits_as<Quad>(words[i]));
  }
  CAR_UNROLL
  for (uint32_t distance = kLanes; distance < kWarp; distance *= 2) {
    Word theirs = bits_as<Word>(total);
    CAR_UNROLL
    for (int i = 0; i < 4; ++i) theirs[i] = ptx::from_partner(theirs[i], distance);
    accumulate(total, bits_as<Quad>(theirs));
  }
  if (lane() < kLanes) by_warp[ptx::thread() / kWarp][lane()] = total;
  ptx::sync_block();
  if (ptx::thread() >= kLanes) return;
  CAR_UNROLL
  for (uint32_t warp = 1; warp < kWarps; ++warp) accumulate(total, by_warp[warp][lane()]);
  static_assert(kMaxTotals == 2);
  char* to = which ? own(p.totals.results[1]) : own(p.totals.results[0]);
  ptx::store_if<kWordBytes>(valid, to + column * 4, bits_as<Word>(total));
}

}  // namespace car
