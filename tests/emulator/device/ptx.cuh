// ffi/device/ptx.cuh for the host. It is first on the include path, and all other device code is
// real.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <type_traits>

#include "device/word.cuh"
#include "machine.h"

#define CAR_DEVICE inline
#define CAR_COLD static inline
#define CAR_KERNEL(threads, blocks)
#define CAR_CONSTANT
#define CAR_UNROLL
#define CAR_NO_UNROLL

namespace car::ptx {

constexpr bool kBlackwell = false, kHopper = true;

inline uint32_t thread() { return machine::place().thread; }
inline uint32_t threads() { return machine::place().threads; }
inline uint32_t block() { return machine::place().block; }
inline uint32_t blocks() { return machine::place().blocks; }
inline uint32_t rank_in_launch() { return machine::place().rank_in_launch; }

template <class Memory>
Memory& block_memory() {
  return *reinterpret_cast<Memory*>(machine::block_memory());
}

inline float* dynamic_block_memory() {
  return reinterpret_cast<float*>(machine::dynamic_block_memory());
}

template <class V>
V pinned(V v) {
  return v;
}

// A GPU's arithmetic gives one NaN, whatever came in.
inline float canonical(float v) { return std::isnan(v) ? bits_as<float>(0x7FFFFFFF) : v; }
inline float add(float a, float b) { return canonical(a + b); }
inline float multiply(float a, float b) { return canonical(a * b); }
inline float multiply_add(float a, float b, float c) { return canonical(std::fma(a, b, c)); }
inline float divide(float a, float b) { return canonical(a / b); }
inline float reciprocal(float a) { return divide(1, a); }
inline float inverse_root(float a) { return canonical(1 / std::sqrt(double(a))); }

template <class T>
uint32_t add_pairs(uint32_t a, uint32_t b) {
  const auto x = bits_as<Array<T, 2>>(a), y = bits_as<Array<T, 2>>(b);
  return bits_as<uint32_t>(Array<T, 2>{{__hadd(x[0], y[0]), __hadd(x[1], y[1])}});
}

inline uint32_t from_lane(uint32_t v, int lane) { return machine::gather_warp(v)[lane % kWarp]; }
inline uint32_t from_partner(uint32_t v, int xor_) { return from_lane(v, thread() % kWarp ^ xor_); }

inline uint32_t largest_in_warp(uint32_t v) {
  const uint32_t* all = machine::gather_warp(v);
  return *std::max_element(all, all + kWarp);
}

inline bool any_lane(bool condition) {
  const uint32_t* all = machine::gather_warp(condition);
  return std::any_of(all, all + kWarp, [](uint32_t one) { return one; });
}

inline void sync_warp() { machine::gather_warp(0); }
inline void sync_block() { machine::any_in_block(false); }
inline bool any_thread(bool condition) { return machine::any_in_block(condition); }

template <class Pointer>
Pointer aligned(Pointer at, int bytes) {
  if (reinterpret_cast<uintptr_t>(at) % bytes) machine::fault("a misaligned access");
  return at;
}

template <bool kOnce = false>
Word load_if(bool wanted, const char* from) {
  Word w{};
  if (wanted) memcpy(&w, aligned(from, kWordBytes), kWordBytes);
  return w;
}

inline uint32_t load_part_if(bool wanted, const void* from, uint32_t otherwise) {
  if (wanted) memcpy(&otherwise, aligned(from, 4), 4);
  return otherwise;
}

inline uint32_t load_half_if(bool wanted, const void* from, uint32_t otherwise) {
  return wanted ? *static_cast<const uint16_t*>(aligned(from, 2)) : otherwise;
}

template <int kBytes, bool kOnce = false>
void store_if(bool wanted, char* to, Word w) {
  if (wanted) memcpy(aligned(to, kBytes), &w, kBytes);
}

inline void prefetch(const char* from, uint32_t bytes) {
  aligned(from + bytes, kWordBytes);
  machine::note_prefetch(aligned(from, kWordBytes), bytes);
}

template <class V>
std::atomic_ref<V> shared(const V* at) {
  return std::atomic_ref(*const_cast<V*>(at));
}

#ifdef CAR_THREAD_SANITIZER
// tests/host/torn_memory.cc has these.
Word load_torn(const char* from);
void store_torn(char* to, Word w);
uint64_t load_relaxed(const uint64_t* from);
uint64_t load_acquire(const uint64_t* from);
void store_relaxed(uint64_t* to, uint64_t v);
void store_release(uint64_t* to, uint64_t v);
#else
inline Word load_torn(const char* from) {
  Word w;
  for (int i = 0; i < 4; ++i) {
    w[i] = shared(reinterpret_cast<const uint32_t*>(from) + i).load(std::memory_order_relaxed);
  }
  return w;
}

inline void store_torn(char* to, Word w) {
  for (int i = 0; i < 4; ++i) {
    shared(reinterpret_cast<uint32_t*>(to) + i).store(w[i], std::memory_order_relaxed);
  }
}

inline uint64_t load_relaxed(const uint64_t* from) {
  return shared(from).load(std::memory_order_relaxed);
}

inline uint64_t load_acquire(const uint64_t* from) {
  return shared(from).load(std::memory_order_acquire);
}

inline void store_relaxed(uint64_t* to, uint64_t v) {
  shared(to).store(v, std::memory_order_relaxed);
}

inline void store_release(uint64_t* to, uint64_t v) {
  shared(to).store(v, std::memory_order_release);
}
#endif

inline Word load_relaxed_if(bool wanted, const char* from, Word w = {}) {
  return wanted ? load_torn(aligned(from, kWordBytes)) : w;
}

template <Evict kEvict = Evict::kNormally>
void store_relaxed_if(bool wanted, char* to, Word w) {
  if (!wanted) return;
  machine::note_store(aligned(to, kWordBytes), kWordBytes);
  store_torn(to, w);
}

inline Array<uint64_t, 2> load_relaxed_pair(const uint64_t* from) {
  return {{load_relaxed(from), load_relaxed(from + 1)}};
}

inline void atomic_add(uint64_t* to, uint64_t v) {
  shared(to).fetch_add(v, std::memory_order_relaxed);
}

inline uint32_t atomic_exchange(uint32_t* to, uint32_t v) {
  return shared(to).exchange(v, std::memory_order_relaxed);
}

inline uint64_t atomic_claim(uint64_t* to, uint64_t v) {
  uint64_t old = 0;
  shared(to).compare_exchange_strong(old, v, std::memory_order_relaxed);
  return old;
}

inline uint64_t nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

inline void pause() { machine::pause(); }
#ifdef CAR_THREAD_SANITIZER
// As on a GPU. A check reads the headers too, and would cover up for a wait that does not.
constexpr uint32_t kPollsPerCheck = 1024;
#else
constexpr uint32_t kPollsPerCheck = 8;
#endif

inline void multicast_store(char*, Word) { machine::fault("there is no switch"); }

template <class T>
Word multicast_sum(const char*) {
  machine::fault("there is no switch");
}

inline void fence_aliases() {}
inline void wait_for_earlier_kernels() {}
inline void let_next_kernel_start() { machine::note_release(); }

// A cluster's fibers share one OS thread, so a mailbox needs no atomics.
struct Mailbox {
  int bytes_due;
  bool expecting, parity;

  [[gnu::no_sanitize_thread]] void count(int bytes) {
    machine::publish(&bytes_due);
    bytes_due += bytes;
    if (!expecting || bytes_due != 0) return;
    expecting = false;
    parity = !parity;
  }
};

inline void open_mailbox(Mailbox* box) { *box = {}; }
inline void cluster_arrive() { machine::cluster_arrive(); }
inline void cluster_wait() { machine::cluster_wait(); }

[[gnu::no_sanitize_thread]] inline void expect_mail(Mailbox* box, int bytes) {
  box->expecting = true;
  box->count(bytes);
}

inline void post(int to, uint32_t* slot, Mailbox* box, uint32_t v) {
  *reinterpret_cast<uint32_t*>(machine::in_block(slot, to)) = v;
  reinterpret_cast<Mailbox*>(machine::in_block(box, to))->count(-4);
}

inline void post(int to, void* slot, Mailbox* box, Word w) {
  memcpy(aligned(machine::in_block(slot, to), kWordBytes), &w, kWordBytes);
  reinterpret_cast<Mailbox*>(machine::in_block(box, to))->count(-kWordBytes);
}

[[gnu::no_sanitize_thread]] inline bool mail_arrived(Mailbox* box, uint32_t parity) {
  if (box->parity == parity) return false;
  machine::observe(&box->bytes_due);
  return true;
}

inline char* for_copies(char* p) { return p; }

template <Evict kEvict>
void start_copy_if(bool wanted, char* to, const char* from) {
  if (wanted) machine::start_copy(aligned(to, kWordBytes), aligned(from, kWordBytes));
}

inline void end_copies() { machine::end_copies(); }

template <int kGroups>
void wait_for_copies() {
  machine::wait_for_copies(kGroups);
}

// Each lane's `v`.
inline Array<uint32_t, kWarp> of_all_lanes(uint32_t v) {
  Array<uint32_t, kWarp> all;
  std::copy_n(machine::gather_warp(v), kWarp, all.at);
  return all;
}

template <bool kTransposed>
Word load_tiles(const char* row) {
  const char* first = machine::dynamic_block_memory();
  const auto rows = of_all_lanes(aligned(row, kWordBytes) - first);
  const int r = thread() % kWarp / 4, c = thread() % 4 * 2;
  Word tiles;
  for (int t = 0; t < 4; ++t) {
    auto at = [&](int i, int j) -> uint32_t {
      if (kTransposed) std::swap(i, j);
      return reinterpret_cast<const uint16_t*>(first + rows[8 * t + i])[j];
    };
    tiles[t] = at(r, c) | at(r, c + 1) << 16;
  }
  return tiles;
}

template <class T>
void multiply_tiles(Array<float, 4>& sum, Word a, uint32_t b0, uint32_t b1) {
  using Tile = Array<Array<T, 8>, 8>;
  auto tile = [](uint32_t own) { return bits_as<Tile>(of_all_lanes(own)); };
  const Tile left[] = {tile(a[0]), tile(a[1]), tile(a[2]), tile(a[3])};
  const Tile right[] = {tile(b0), tile(b1)};
  const int r = thread() % kWarp / 4, c = thread() % 4 * 2;
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 16; ++k) {
      sum[i] += float(left[i / 2 + k / 8 * 2][r][k % 8]) * float(right[k / 8][c + i % 2][k % 8]);
    }
  }
}

}  // namespace car::ptx
