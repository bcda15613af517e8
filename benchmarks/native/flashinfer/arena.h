// Device memory that lasts for one case. Hundreds of cudaMalloc calls would outlast its timing.
#pragma once

#include <cstdint>

#include "contender.h"

namespace arena {

char* take(size_t bytes);
void release_all();

void fill(void* memory, size_t bytes, uint32_t word);

inline char* filled(size_t bytes, uint32_t word) {
  char* memory = take(bytes);
  fill(memory, bytes, word);
  return memory;
}

template <class V>
V* upload(const std::vector<V>& values) {
  void* memory = take(values.size() * sizeof(V));
  check(cudaMemcpy(memory, values.data(), values.size() * sizeof(V), cudaMemcpyHostToDevice));
  return static_cast<V*>(memory);
}

}  // namespace arena
