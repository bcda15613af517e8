// What host and device code both start from. NVRTC has no standard library.
#pragma once

#ifdef __CUDACC_RTC__
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long;
using int32_t = int;
using int64_t = long;
using uintptr_t = unsigned long;
#else
#include <stdint.h>
#include <string.h>
#endif

namespace car {

constexpr int kMaxWorld = 72;
constexpr int kMaxIslandsWorld = 16;  // of a group that is split in two
constexpr uint32_t kWarp = 32;
constexpr int kWordBytes = 16;
constexpr uint32_t kSegmentBytes = kWarp * kWordBytes;
constexpr int kMaxCluster = 8;
constexpr int64_t kMaxColumns = 1 << 28;
// The widest float32 row that fits the shared memory of every supported GPU.
constexpr int kSharedRowColumns = 24576;
// On the FP8 wire, 512 values are 32 words of codes and a word of scales, padded to 128-byte lines.
constexpr int kPacketValues = 512;
constexpr int kPacketBytes = 640;
// One block adds up this many columns of the teams' totals: a cache line of each.
constexpr int kTotalsColumns = 32;

template <class A, class B>
constexpr A ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
constexpr A round_up(A a, B b) {
  return ceil_div(a, b) * b;
}

template <class A>
constexpr A smaller(A a, A b) {
  return a < b ? a : b;
}

constexpr bool is_power_of_two(uint32_t n) { return n && !(n & (n - 1)); }

}  // namespace car
