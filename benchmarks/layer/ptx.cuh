// ffi/device/ptx.cuh with a link in it: an exchange holds back its first send for 2 µs. With one
// row a team and the ranks in one launch, that is the same as data that arrives so much later.
#pragma once

#define load_relaxed_pair load_pair_promptly
#include "prompt_ptx.cuh"
#undef load_relaxed_pair

namespace car::ptx {

constexpr uint64_t kLinkNanoseconds = 2000;

// Every thread of an exchange reads its epoch with this, once, before it sends.
CAR_DEVICE Array<uint64_t, 2> load_relaxed_pair(const uint64_t* from) {
  if constexpr (kSpec.one_shot) {
    for (const uint64_t start = nanoseconds(); nanoseconds() - start < kLinkNanoseconds;) pause();
  }
  return load_pair_promptly(from);
}

}  // namespace car::ptx
