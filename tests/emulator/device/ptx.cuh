// ffi/device/ptx.cuh for the host. It is first on the include path, and all other device code is
// real. Every call's kernel is compiled with it, so it includes nothing of the standard library.
#pragma once

#include "device/word.cuh"
#include "machine.h"

#define CAR_DEVICE inline
#define CAR_COLD static inline
#define CAR_KERNEL(name, Parameters) extern "C" void name(const Parameters& p)
#define CAR_UNROLL
#define CAR_NO_UNROLL

// NVRTC declares these by itself.
extern "C" {
float floorf(float) noexcept, ceilf(float) noexcept, rintf(float) noexcept, roundf(float) noexcept;
float sqrtf(float) noexcept, powf(float, float) noexcept, tanhf(float) noexcept;
float expf(float) noexcept, exp2f(float) noexcept, expm1f(float) noexcept;
float logf(float) noexcept, log1pf(float) noexcept, erff(float) noexcept, erfcf(float) noexcept;
}

namespace car::ptx {

constexpr bool kBlackwell = false, kHopper = true;

inline uint32_t thread() { return machine::place().thread; }
inline uint32_t block() { return machine::place().block; }
inline uint32_t blocks() { return machine::place().blocks; }
inline uint32_t grid_row() { return machine::place().rank_in_launch; }

template <class Memory>
Memory& block_memory() {
  static_assert(sizeof(Memory) <= machine::kStaticSharedBytes);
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
inline float canonical(float v) { return v != v ? __builtin_bit_cast(float, 0x7FFFFFFF) : v; }
inline float add(float a, float b) { return canonical(a + b); }
inline float multiply(float a, float b) { return canonical(a * b); }
inline float multiply_add(float a, float b, float c) { return canonical(__builtin_fmaf(a, b, c)); }
inline float divide(float a, float b) { return canonical(a / b); }
inline float reciprocal(float a) { return divide(1, a); }
inline float inverse_root(float a) { return canonical(1 / __builtin_sqrt(a)); }
inline float quick_divide(float a, float b) { return divide(a, b); }
inline float greatest_or_nan(float a, float b) {
  return a != a || b != b ? add(a, b) : a > b || (a == b && __builtin_signbit(b)) ? a : b;
}
inline float least(float a, float b) { return __builtin_fminf(a, b); }
inline float greatest(float a, float b) { return __builtin_fmaxf(a, b); }
inline float magnitude(float a) { return __builtin_fabsf(a); }

// instructions.cc has these.
uint32_t add_pairs(Dtype dtype, uint32_t a, uint32_t b);
uint32_t to_pair(Dtype dtype, float even, float odd);
Array<float, 2> from_float16_pair(uint32_t pair);
uint32_t largest_in_warp(uint32_t v);
bool any_lane(bool condition);
uint64_t nanoseconds();
Word load_tiles(bool transposed, const char* row);
void multiply_tiles(Dtype dtype, Array<float, 4>& sum, Word a, uint32_t b0, uint32_t b1);

template <Dtype kDtype>
uint32_t add_pairs(uint32_t a, uint32_t b) {
  return add_pairs(kDtype, a, b);
}

template <Dtype kDtype>
uint32_t to_pair(float even, float odd) {
  return to_pair(kDtype, even, odd);
}

inline uint32_t from_lane(uint32_t v, int lane) { return machine::gather_warp(v)[lane % kWarp]; }
inline uint32_t from_partner(uint32_t v, int xor_) { return from_lane(v, thread() % kWarp ^ xor_); }
inline void sync_warp() { machine::gather_warp(0); }
inline void sync_block() { machine::any_in_block(false); }
inline bool any_thread(bool condition) { return machine::any_in_block(condition); }
inline bool any_with_signaller(bool condition) { return machine::any_in_block(condition, true); }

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

// Memory that peers share. instructions.cc has these, and for ThreadSanitizer host/torn_memory.cc.
Word load_torn(const char* from);
void store_torn(char* to, Word w);
uint64_t load_relaxed(const uint64_t* from);
uint64_t load_acquire(const uint64_t* from);
void store_relaxed(uint64_t* to, uint64_t v);
void store_release(uint64_t* to, uint64_t v);

inline Word load_relaxed_if(bool wanted, const char* from, Word w = {}) {
  return wanted ? load_torn(aligned(from, kWordBytes)) : w;
}

template <Evict kEvict = Evict::kNormally>
void store_relaxed_if(bool wanted, char* to, Word w) {
  if (wanted && machine::note_store(aligned(to, kWordBytes), kWordBytes)) store_torn(to, w);
}

inline Array<uint64_t, 2> load_relaxed_pair(const uint64_t* from) {
  return {{load_relaxed(from), load_relaxed(from + 1)}};
}

inline void atomic_add(uint64_t* to, uint64_t v) { __atomic_fetch_add(to, v, __ATOMIC_RELAXED); }

inline uint32_t atomic_exchange(uint32_t* to, uint32_t v) {
  return __atomic_exchange_n(to, v, __ATOMIC_RELAXED);
}

inline uint64_t atomic_claim(uint64_t* to, uint64_t v) {
  uint64_t old = 0;
  __atomic_compare_exchange_n(to, &old, v, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return old;
}

inline void pause() { machine::pause(); }
#ifdef CAR_THREAD_SANITIZER
// As on a GPU. A check reads the headers too, and would cover up for a wait that does not.
constexpr uint32_t kPollsPerCheck = 1024;
#else
constexpr uint32_t kPollsPerCheck = 8;
#endif

inline void multicast_store(char*, Word) { machine::fault("there is no switch"); }

template <Dtype>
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

template <bool kTransposed>
Word load_tiles(const char* row) {
  return load_tiles(kTransposed, row);
}

template <Dtype kDtype>
void multiply_tiles(Array<float, 4>& sum, Word a, uint32_t b0, uint32_t b1) {
  multiply_tiles(kDtype, sum, a, b0, b1);
}

}  // namespace car::ptx
