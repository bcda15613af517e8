// ffi/device/ptx.cuh with a link in it.
//
// A sender stamps each Lamport word with the time at which it is due, and until then a poll finds
// the word empty. So a sender never waits, and any number of words are in flight at once. Headers,
// flags and remote reads are not delayed, which rules out the exchanges that stage their rows.
#pragma once

#define load_relaxed_if load_promptly_if
#define store_relaxed_if store_promptly_if
#include "prompt_ptx.cuh"
#undef load_relaxed_if
#undef store_relaxed_if

#include "layout.h"

namespace car::ptx {

CAR_DEVICE uint32_t link_offset(const char* at) { return uintptr_t(at) % delayed::kBytes; }

CAR_DEVICE const char* stamp_of(const char* at) {
  return at - link_offset(at) + delayed::kStampsAt + link_offset(at) / 4;
}

CAR_DEVICE Word load_relaxed_if(bool wanted, const char* from, Word w = {}) {
  w = load_promptly_if(wanted, from, w);
  wanted &= link_offset(from) < delayed::kStampsAt;
  uint32_t due = 0;
  asm volatile(CAR_IF("%2", "ld.relaxed.gpu.global.u32 %0, [%1]")
               : "+r"(due)
               : "l"(stamp_of(from)), "r"(int(wanted))
               : "memory");
  const bool early = (due == delayed::kNever) | (int32_t(uint32_t(nanoseconds()) - due) < 0);
  if (wanted & early) w[0] = 0xFFFFFFFF;
  return w;
}

template <Evict kEvict = Evict::kNormally>
CAR_DEVICE void store_relaxed_if(bool wanted, char* to, Word w) {
  // A masked lane's address may lie past its row, but never past the workspaces.
  const char* delay = to - link_offset(to) + delayed::kDelayAt;
  const bool crosses = link_offset(to) / delayed::kWorkspaceBytes != grid_row();
  const uint32_t wait = crosses ? __ldg(reinterpret_cast<const uint32_t*>(delay)) : 0;
  const bool clears = w[0] == 0xFFFFFFFF;
  const uint32_t due = clears ? delayed::kNever : (uint32_t(nanoseconds()) + wait) & ~1u;
  store_promptly_if<kEvict>(wanted, to, w);
  asm volatile(CAR_IF("%2", "st.relaxed.gpu.global.u32 [%0], %1")::"l"(stamp_of(to)), "r"(due),
               "r"(int(wanted))
               : "memory");
}

}  // namespace car::ptx
