// Every instruction that plain C++ cannot say. The tests replace this one header to run the rest of
// the device code on CPU threads.
#pragma once

#include "device/config.cuh"

#define CAR_DEVICE __device__ __forceinline__
#define CAR_COLD static __device__ __noinline__
#define CAR_KERNEL(name, Parameters)           \
  extern "C" __global__ __launch_bounds__(     \
      kSpec.block_threads() * kSpec.bundled(), \
      kResidentBlocks / kSpec.bundled()) void name(const __grid_constant__ Parameters p)
#define CAR_UNROLL _Pragma("unroll")
#define CAR_NO_UNROLL _Pragma("unroll 1")

#if __CUDA_ARCH__ >= 900
#define CAR_SINCE_HOPPER(...) asm volatile(__VA_ARGS__)
#else
#define CAR_SINCE_HOPPER(...)
#endif

namespace car::ptx {

#if __CUDA_ARCH__ >= 1000
constexpr bool kBlackwell = true;
#else
constexpr bool kBlackwell = false;
#endif

#if __CUDA_ARCH__ == 900
constexpr bool kHopper = true;
#else
constexpr bool kHopper = false;
#endif

// Where a thread is. Blocks that must share a multiprocessor are launched as the rows of one, and
// nothing outside this file can tell.

CAR_DEVICE uint32_t in_bundle() { return kSpec.bundled() > 1 ? threadIdx.y : 0; }

CAR_DEVICE uint32_t thread() { return threadIdx.x; }
CAR_DEVICE uint32_t block() { return blockIdx.x * kSpec.bundled() + in_bundle(); }
CAR_DEVICE uint32_t blocks() { return gridDim.x * kSpec.bundled(); }
CAR_DEVICE uint32_t grid_row() { return blockIdx.y; }

template <class Memory>
CAR_DEVICE Memory& block_memory() {
  __shared__ Memory memory[kSpec.bundled()];
  return memory[in_bundle()];
}

CAR_DEVICE float* dynamic_block_memory() {
  extern __shared__ float4 dynamic[];
  return reinterpret_cast<float*>(dynamic +
                                  in_bundle() * (kSpec.depth + kSpec.total_words()) * kThreads * K);
}

// Has a value computed here and kept. Left alone, the compiler computes addresses again at each
// use, which puts them between a poll and the next.
CAR_DEVICE uint32_t pinned(uint32_t v) {
  asm volatile("" : "+r"(v));
  return v;
}

template <class V>
CAR_DEVICE V* pinned(V* p) {
  asm volatile("" : "+l"(p));
  return p;
}

// Arithmetic that the compiler may not fuse or reorder, so that all kernels round alike.

CAR_DEVICE float add(float a, float b) { return __fadd_rn(a, b); }
CAR_DEVICE float multiply(float a, float b) { return __fmul_rn(a, b); }
CAR_DEVICE float multiply_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }
CAR_DEVICE float divide(float a, float b) { return __fdiv_rn(a, b); }
CAR_DEVICE float reciprocal(float a) { return __frcp_rn(a); }
CAR_DEVICE float inverse_root(float a) { return rsqrtf(a); }

// Within two units in the last place, as XLA divides.
CAR_DEVICE float quick_divide(float a, float b) {
  float quotient;
  asm("div.full.f32 %0, %1, %2;" : "=f"(quotient) : "f"(a), "f"(b));
  return quotient;
}

CAR_DEVICE float greatest_or_nan(float a, float b) {
  float greatest;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(greatest) : "f"(a), "f"(b));
  return greatest;
}

CAR_DEVICE float least(float a, float b) { return fminf(a, b); }
CAR_DEVICE float greatest(float a, float b) { return fmaxf(a, b); }
CAR_DEVICE float magnitude(float a) { return fabsf(a); }

// Pairs of 16-bit floats, with the even one in the low half. CUDA's headers for these types would
// double the time that a kernel takes to compile.

template <Dtype kDtype>
CAR_DEVICE uint32_t add_pairs(uint32_t a, uint32_t b) {
  uint32_t sum;
  if constexpr (kDtype == Dtype::kFloat16) {
    asm("add.rn.f16x2 %0, %1, %2;" : "=r"(sum) : "r"(a), "r"(b));
  } else if constexpr (kHopper || kBlackwell) {
    asm("add.rn.bf16x2 %0, %1, %2;" : "=r"(sum) : "r"(a), "r"(b));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %3, %2;" : "=r"(sum) : "r"(a), "r"(b), "r"(0x3F803F80));
  }
  return sum;
}

// Rounds to nearest even.
template <Dtype kDtype>
CAR_DEVICE uint32_t to_pair(float even, float odd) {
  uint32_t pair;
  if constexpr (kDtype == Dtype::kFloat16) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(even), "f"(odd));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(even), "f"(odd));
  }
  return pair;
}

CAR_DEVICE Array<float, 2> from_float16_pair(uint32_t pair) {
  Array<float, 2> v;
  asm("{ .reg .f16 even, odd; mov.b32 {even, odd}, %2; cvt.f32.f16 %0, even; cvt.f32.f16 %1, odd; }"
      : "=f"(v[0]), "=f"(v[1])
      : "r"(pair));
  return v;
}

#if __CUDA_ARCH__ >= 890
#define CAR_HAS_FP8_CONVERSION
// Two e4m3 codes, with `even` in the low byte.
CAR_DEVICE uint32_t fp8_pair(float even, float odd) {
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(even), "f"(odd));
  return pair;
}

CAR_DEVICE Array<float, 2> from_fp8_pair(uint32_t pair) {
  uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(uint16_t(pair)));
  return from_float16_pair(halves);
}
#endif

#if defined(__CUDA_ARCH_FAMILY_SPECIFIC__) && __CUDA_ARCH__ >= 1000
#define CAR_HAS_FP4_CONVERSION
// Two e2m1 codes, with `even` in the low nibble.
CAR_DEVICE uint32_t fp4_pair(float even, float odd) {
  uint32_t pair;
  asm("{ .reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, %2, %1; cvt.u32.u8 %0, pair; }"
      : "=r"(pair)
      : "f"(even), "f"(odd));
  return pair;
}
#endif

// Warps and blocks.

constexpr uint32_t kAllLanes = 0xFFFFFFFF;

// `lane` counts modulo 32.
CAR_DEVICE uint32_t from_lane(uint32_t v, int lane) { return __shfl_sync(kAllLanes, v, lane); }
CAR_DEVICE uint32_t from_partner(uint32_t v, int xor_) {
  return __shfl_xor_sync(kAllLanes, v, xor_);
}
CAR_DEVICE uint32_t largest_in_warp(uint32_t v) { return __reduce_max_sync(kAllLanes, v); }
CAR_DEVICE bool any_lane(bool condition) { return __any_sync(kAllLanes, condition); }
CAR_DEVICE void sync_warp() { __syncwarp(); }
CAR_DEVICE bool any_thread(bool condition) { return __syncthreads_or(condition); }

// This leaves out a pipeline's signaller.
CAR_DEVICE void sync_block() {
  if constexpr (kSpec.pipelined()) {
    asm volatile("bar.sync %0, %1;" ::"r"(2 * in_bundle()), "n"(kThreads) : "memory");
  } else {
    __syncthreads();
  }
}

// A pipeline's `any_thread`.
CAR_DEVICE bool any_with_signaller(bool condition) {
  uint32_t any;
  asm volatile(
      "{ .reg .pred own, any; setp.ne.u32 own, %1, 0; barrier.red.or.pred any, %2, %3, own;"
      "  selp.u32 %0, 1, 0, any; }"
      : "=r"(any)
      : "r"(int(condition)), "r"(2 * in_bundle() + 1), "n"(kSpec.block_threads())
      : "memory");
  return any;
}

// Memory. Accesses keep their order, so a load is in flight from where it is written, and they take
// their mask as a predicate: a branch around each would double the length of a short kernel.

#define CAR_IF(operand, instruction) \
  "{ .reg .pred wanted; setp.ne.u32 wanted, " operand ", 0; @wanted " instruction "; }"

#define CAR_LOAD_IF(instruction)                                          \
  asm volatile(CAR_IF("%5", instruction ".v4.u32 {%0, %1, %2, %3}, [%4]") \
               : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3])           \
               : "l"(from), "r"(int(wanted))                              \
               : "memory")

// Zero if not wanted. With kOnce, here and below, the line is the first to leave the cache.
template <bool kOnce = false>
CAR_DEVICE Word load_if(bool wanted, const char* from) {
  Word w{};
  if constexpr (kOnce) CAR_LOAD_IF("ld.global.cs");
  if constexpr (!kOnce) CAR_LOAD_IF("ld.global");
  return w;
}

CAR_DEVICE uint32_t load_part_if(bool wanted, const void* from, uint32_t otherwise) {
  asm volatile(CAR_IF("%2", "ld.global.u32 %0, [%1]")
               : "+r"(otherwise)
               : "l"(from), "r"(int(wanted))
               : "memory");
  return otherwise;
}

CAR_DEVICE uint32_t load_half_if(bool wanted, const void* from, uint32_t otherwise) {
  asm volatile(CAR_IF("%2", "ld.global.u16 %0, [%1]")
               : "+r"(otherwise)
               : "l"(from), "r"(int(wanted))
               : "memory");
  return otherwise;
}

#define CAR_STORE_IF(instruction)                                                              \
  asm volatile(CAR_IF("%5", instruction)::"l"(to), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), \
               "r"(int(wanted))                                                                \
               : "memory")

// Stores the first kBytes of `w`.
template <int kBytes, bool kOnce = false>
CAR_DEVICE void store_if(bool wanted, char* to, Word w) {
  if constexpr (kBytes == 16 && kOnce) CAR_STORE_IF("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4}");
  if constexpr (kBytes == 8 && kOnce) CAR_STORE_IF("st.global.cs.v2.u32 [%0], {%1, %2}");
  if constexpr (kBytes == 16 && !kOnce) CAR_STORE_IF("st.global.v4.u32 [%0], {%1, %2, %3, %4}");
  if constexpr (kBytes == 8 && !kOnce) CAR_STORE_IF("st.global.v2.u32 [%0], {%1, %2}");
  if constexpr (kBytes == 4) CAR_STORE_IF("st.global.u32 [%0], %1");
  if constexpr (kBytes == 2) CAR_STORE_IF("st.global.u16 [%0], %1");
  if constexpr (kBytes == 1) CAR_STORE_IF("st.global.u8 [%0], %1");
}

// Starts to bring whole, aligned words into the L2 cache.
CAR_DEVICE void prefetch(const char* from, uint32_t bytes) {
  CAR_SINCE_HOPPER("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// Memory that other GPUs or the host touch. Each 32-bit part of a Word is atomic, but not the Word.

// `w` if not wanted.
CAR_DEVICE Word load_relaxed_if(bool wanted, const char* from, Word w = {}) {
  CAR_LOAD_IF("ld.relaxed.sys.global");
  return w;
}

#define CAR_STORE_WITH_POLICY(priority)                                                        \
  asm volatile(                                                                                \
      "{ .reg .b64 policy; createpolicy.fractional.L2::" priority ".b64 policy, 1.0;" CAR_IF(  \
          "%5",                                                                                \
          "st.relaxed.sys.global.L2::cache_hint.v4.u32 [%0], {%1, %2, %3, %4}, policy") "}" :: \
          "l"(to),                                                                             \
      "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "r"(int(wanted))                             \
      : "memory")

template <Evict kEvict = Evict::kNormally>
CAR_DEVICE void store_relaxed_if(bool wanted, char* to, Word w) {
  if constexpr (kEvict == Evict::kFirst) {
    CAR_STORE_WITH_POLICY("evict_first");
  } else if constexpr (kEvict == Evict::kLast) {
    CAR_STORE_WITH_POLICY("evict_last");
  } else {
    CAR_STORE_IF("st.relaxed.sys.global.v4.u32 [%0], {%1, %2, %3, %4}");
  }
}

CAR_DEVICE uint64_t load_relaxed(const uint64_t* from) {
  uint64_t v;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(v) : "l"(from) : "memory");
  return v;
}

CAR_DEVICE Array<uint64_t, 2> load_relaxed_pair(const uint64_t* from) {
  Array<uint64_t, 2> v;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(v[0]), "=l"(v[1])
               : "l"(from)
               : "memory");
  return v;
}

CAR_DEVICE uint64_t load_acquire(const uint64_t* from) {
  uint64_t v;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(v) : "l"(from) : "memory");
  return v;
}

CAR_DEVICE void store_relaxed(uint64_t* to, uint64_t v) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(to), "l"(v) : "memory");
}

CAR_DEVICE void store_release(uint64_t* to, uint64_t v) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(to), "l"(v) : "memory");
}

// For a rank's own workspace only: PCIe has no read-modify-write.

CAR_DEVICE void atomic_add(uint64_t* to, uint64_t v) {
  asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(to), "l"(v) : "memory");
}

CAR_DEVICE uint32_t atomic_exchange(uint32_t* to, uint32_t v) {
  uint32_t old;
  asm volatile("atom.relaxed.gpu.global.exch.b32 %0, [%1], %2;"
               : "=r"(old)
               : "l"(to), "r"(v)
               : "memory");
  return old;
}

// Stores `v` if the word is zero, and returns what it held.
CAR_DEVICE uint64_t atomic_claim(uint64_t* to, uint64_t v) {
  uint64_t old;
  asm volatile("atom.relaxed.sys.global.cas.b64 %0, [%1], 0, %2;"
               : "=l"(old)
               : "l"(to), "l"(v)
               : "memory");
  return old;
}

CAR_DEVICE uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Between two polls. A GPU has nothing better to do.
CAR_DEVICE void pause() {}
constexpr uint32_t kPollsPerCheck = 1024;

// NVSwitch multicast.

CAR_DEVICE void multicast_store(char* to, Word w) {
  CAR_SINCE_HOPPER("multimem.st.relaxed.sys.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to),
                   "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]) : "memory");
}

#define CAR_MULTICAST_SUM(type)                                     \
  CAR_SINCE_HOPPER("multimem.ld_reduce.relaxed.sys.global.add" type \
                   " {%0, %1, %2, %3}, [%4];" : "=r"(w[0]),         \
                   "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(from) : "memory")

// The sum of every rank's word, accumulated in float32 inside the switch.
template <Dtype kDtype>
CAR_DEVICE Word multicast_sum(const char* from) {
  Word w{};
  if constexpr (kDtype == Dtype::kBfloat16) {
    CAR_MULTICAST_SUM(".acc::f32.v4.bf16x2");
  } else if constexpr (kDtype == Dtype::kFloat16) {
    CAR_MULTICAST_SUM(".acc::f32.v4.f16x2");
  } else {
    CAR_MULTICAST_SUM(".v4.f32");
  }
  return w;
}

// Orders accesses to one memory through its unicast and its multicast address.
CAR_DEVICE void fence_aliases() { CAR_SINCE_HOPPER("fence.proxy.alias;" :: : "memory"); }

// Programmatic dependent launch.

CAR_DEVICE void wait_for_earlier_kernels() {
  CAR_SINCE_HOPPER("griddepcontrol.wait;" :: : "memory");
}

// Only a kernel of ours may be let in. Ours read nothing that is being written until they have
// waited, but the compiler moves the read-only loads of XLA's kernels above their wait.
CAR_DEVICE void let_next_kernel_start() { CAR_SINCE_HOPPER("griddepcontrol.launch_dependents;"); }

// Clusters. A mailbox is a barrier that counts the bytes delivered to its block.

using Mailbox = uint64_t;

CAR_DEVICE uint32_t shared_address(const void* p) { return __cvta_generic_to_shared(p); }

CAR_DEVICE void open_mailbox(Mailbox* box) {
  CAR_SINCE_HOPPER(
      "mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(
          shared_address(box)) : "memory");
}

CAR_DEVICE void cluster_arrive() {
  CAR_SINCE_HOPPER("barrier.cluster.arrive.relaxed;" :: : "memory");
}
CAR_DEVICE void cluster_wait() { CAR_SINCE_HOPPER("barrier.cluster.wait;" :: : "memory"); }

CAR_DEVICE void expect_mail(Mailbox* box, int bytes) {
  CAR_SINCE_HOPPER(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(box)),
      "r"(bytes) : "memory");
}

// Writes `v` to the place of `slot` in block `to` of the cluster, and counts it in its mailbox.
CAR_DEVICE void post(int to, uint32_t* slot, Mailbox* box, uint32_t v) {
  CAR_SINCE_HOPPER(
      "{ .reg .u32 slot, box;"
      "  mapa.shared::cluster.u32 slot, %0, %2;"
      "  mapa.shared::cluster.u32 box, %1, %2;"
      "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [slot], %3, [box]; }" ::"r"(
          shared_address(slot)),
      "r"(shared_address(box)), "r"(to), "r"(v) : "memory");
}

CAR_DEVICE void post(int to, void* slot, Mailbox* box, Word w) {
  CAR_SINCE_HOPPER(
      "{ .reg .u32 slot, box;"
      "  mapa.shared::cluster.u32 slot, %0, %2;"
      "  mapa.shared::cluster.u32 box, %1, %2;"
      "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.u32"
      "      [slot], {%3, %4, %5, %6}, [box]; }" ::"r"(shared_address(slot)),
      "r"(shared_address(box)), "r"(to), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]) : "memory");
}

CAR_DEVICE bool mail_arrived(Mailbox* box, uint32_t parity) {
  uint32_t done = 1;
  CAR_SINCE_HOPPER(
      "{ .reg .pred done;"
      "  mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%1], %2;"
      "  selp.u32 %0, 1, 0, done; }" : "=r"(done) : "r"(shared_address(box)),
      "r"(parity) : "memory");
  return done;
}

// Copies of words into shared memory. A thread ends them in groups, which arrive in order.

// `p`, a word's address, in a register of each thread's own. Where ptxas 13.0 can move a part of a
// copy's address to a uniform register, it gives a copy with a cache hint registers that nothing
// has set.
CAR_DEVICE char* for_copies(char* p) {
  // Counting in words keeps its alignment known, without which a word is four loads.
  const uint32_t own = from_lane(shared_address(p) / kWordBytes, thread());
  return static_cast<char*>(__cvta_shared_to_generic(own * kWordBytes));
}

template <Evict kEvict>
CAR_DEVICE void start_copy_if(bool wanted, char* to, const char* from) {
  if constexpr (kEvict == Evict::kFirst) {
    asm volatile(
        "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;" CAR_IF(
            "%2", "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, policy") "}" ::
            "r"(shared_address(to)),
        "l"(from), "r"(int(wanted))
        : "memory");
  } else {
    asm volatile(CAR_IF("%2", "cp.async.cg.shared.global [%0], [%1], 16")::"r"(shared_address(to)),
                 "l"(from), "r"(int(wanted))
                 : "memory");
  }
}

CAR_DEVICE void end_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Until at most so many of this thread's groups are still under way.
template <int kGroups>
CAR_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroups) : "memory");
}

// Tensor cores. A tile is 8 x 8 values of 16 bits, of which lane l has two, from 2 (l % 4) on in
// the row l / 4.

#define CAR_LOAD_TILES(order)                                                              \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" order ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(tiles[0]), "=r"(tiles[1]), "=r"(tiles[2]), "=r"(tiles[3])            \
               : "r"(shared_address(row))                                                  \
               : "memory")

// Four tiles from shared memory. Lane l names the row l % 8 of the tile l / 8.
template <bool kTransposed>
CAR_DEVICE Word load_tiles(const char* row) {
  Word tiles;
  if constexpr (kTransposed) CAR_LOAD_TILES(".trans");
  if constexpr (!kTransposed) CAR_LOAD_TILES("");
  return tiles;
}

#define CAR_MULTIPLY_TILES(type)                                                      \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])               \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// sum += [a0 a2; a1 a3] [b0 b1]^T. `sum` is two tiles of float32, one above the other.
template <Dtype kDtype>
CAR_DEVICE void multiply_tiles(Array<float, 4>& sum, Word a, uint32_t b0, uint32_t b1) {
  if constexpr (kDtype == Dtype::kFloat16) CAR_MULTIPLY_TILES("f16");
  if constexpr (kDtype == Dtype::kBfloat16) CAR_MULTIPLY_TILES("bf16");
}

}  // namespace car::ptx
