// The instructions of device/ptx.cuh that need a library. CUDA's own host code does the rounding.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <atomic>
#include <chrono>

#include "device/ptx.cuh"

namespace car::ptx {

static float widened(Dtype dtype, uint16_t bits) {
  return dtype == Dtype::kFloat16 ? float(bits_as<__half>(bits))
                                  : bits_as<float>(uint32_t(bits) << 16);
}

uint32_t to_pair(Dtype dtype, float even, float odd) {
  return dtype == Dtype::kFloat16 ? bits_as<uint32_t>(__floats2half2_rn(even, odd))
                                  : bits_as<uint32_t>(__floats2bfloat162_rn(even, odd));
}

uint32_t add_pairs(Dtype dtype, uint32_t a, uint32_t b) {
  return to_pair(dtype, widened(dtype, a) + widened(dtype, b),
                 widened(dtype, a >> 16) + widened(dtype, b >> 16));
}

Array<float, 2> from_float16_pair(uint32_t pair) {
  return {{widened(Dtype::kFloat16, pair), widened(Dtype::kFloat16, pair >> 16)}};
}

uint32_t largest_in_warp(uint32_t v) {
  const uint32_t* all = machine::gather_warp(v);
  return *std::max_element(all, all + kWarp);
}

bool any_lane(bool condition) { return largest_in_warp(condition); }

uint64_t nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

#ifndef CAR_THREAD_SANITIZER
template <class V>
static std::atomic_ref<V> shared(const V* at) {
  return std::atomic_ref(*const_cast<V*>(at));
}

Word load_torn(const char* from) {
  Word w;
  for (int i = 0; i < 4; ++i) {
    w[i] = shared(reinterpret_cast<const uint32_t*>(from) + i).load(std::memory_order_relaxed);
  }
  return w;
}

void store_torn(char* to, Word w) {
  for (int i = 0; i < 4; ++i) {
    shared(reinterpret_cast<uint32_t*>(to) + i).store(w[i], std::memory_order_relaxed);
  }
}

uint64_t load_relaxed(const uint64_t* from) { return shared(from).load(std::memory_order_relaxed); }

uint64_t load_acquire(const uint64_t* from) { return shared(from).load(std::memory_order_acquire); }

void store_relaxed(uint64_t* to, uint64_t v) { shared(to).store(v, std::memory_order_relaxed); }

void store_release(uint64_t* to, uint64_t v) { shared(to).store(v, std::memory_order_release); }
#endif

// Each lane's `v`.
static Array<uint32_t, kWarp> of_all_lanes(uint32_t v) {
  Array<uint32_t, kWarp> all;
  std::copy_n(machine::gather_warp(v), kWarp, all.at);
  return all;
}

Word load_tiles(bool transposed, const char* row) {
  const char* first = machine::dynamic_block_memory();
  const auto rows = of_all_lanes(aligned(row, kWordBytes) - first);
  const int r = thread() % kWarp / 4, c = thread() % 4 * 2;
  Word tiles;
  for (int t = 0; t < 4; ++t) {
    auto at = [&](int i, int j) -> uint32_t {
      if (transposed) std::swap(i, j);
      return reinterpret_cast<const uint16_t*>(first + rows[8 * t + i])[j];
    };
    tiles[t] = at(r, c) | at(r, c + 1) << 16;
  }
  return tiles;
}

void multiply_tiles(Dtype dtype, Array<float, 4>& sum, Word a, uint32_t b0, uint32_t b1) {
  using Tile = Array<Array<uint16_t, 8>, 8>;
  auto tile = [](uint32_t own) { return bits_as<Tile>(of_all_lanes(own)); };
  const Tile left[] = {tile(a[0]), tile(a[1]), tile(a[2]), tile(a[3])};
  const Tile right[] = {tile(b0), tile(b1)};
  const int r = thread() % kWarp / 4, c = thread() % 4 * 2;
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 16; ++k) {
      sum[i] += widened(dtype, left[i / 2 + k / 8 * 2][r][k % 8]) *
                widened(dtype, right[k / 8][c + i % 2][k % 8]);
    }
  }
}

}  // namespace car::ptx
