#include "arena.h"

namespace arena {
namespace {

constexpr size_t kBytes = size_t{12} << 30;
constexpr size_t kAlignment = 512;

size_t used = 0;

__global__ void fill_words(uint32_t* words, size_t count, uint32_t word) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    words[i] = word;
  }
}

}  // namespace

char* take(size_t bytes) {
  static void* base = nullptr;
  if (!base) check(cudaMalloc(&base, kBytes));
  if (bytes > kBytes - used) throw std::runtime_error("the case does not fit the driver's memory");
  char* memory = static_cast<char*>(base) + used;
  used += (bytes + kAlignment - 1) / kAlignment * kAlignment;
  return memory;
}

void release_all() { used = 0; }

void fill(void* memory, size_t bytes, uint32_t word) {
  fill_words<<<256, 256>>>(static_cast<uint32_t*>(memory), bytes / sizeof(word), word);
  check(cudaGetLastError());
}

}  // namespace arena
