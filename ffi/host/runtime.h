// The few things that the host code asks of a GPU. Each acts on the thread's current context, and
// throws std::runtime_error if it fails. The tests implement them a second time, on CPU threads.
#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "shared/matmul_params.h"

namespace car::runtime {

struct Device {
  int architecture;  // 10 * major + minor
  int multiprocessors;
  bool matmuls;  // it has the shared memory and the driver for those kernels

  // Then it has clusters and programmatic dependent launch.
  bool since_hopper() const { return architecture >= 90; }
};

// A block's threads and a cluster's blocks are in the kernel's Spec.
struct Grid {
  int blocks, ranks;
  bool dependent_launch;
  // A multiprocessor divides its cache and its shared memory anew only when it is empty.
  bool beside_matmul = false;
  // The blocks then fill whole pairs of multiprocessors, and leave whole pairs to others' clusters.
  bool in_pairs = false;
};

using Function = void*;

uintptr_t context();
Device describe();

// The kernel `name` of a compiler's image, ready to be launched without any further wait.
Function load(const std::string& image, const std::string& name, const Spec& spec);

// `params` are those that the kernel's source names.
void launch(Function function, const Spec& spec, const Grid& grid, const void* params,
            void* stream);
bool is_capturing(void* stream);

// Its blocks take a free multiprocessor before those of other streams. Neither is ever destroyed.
void* create_urgent_stream();
void* create_event();
void record(void* event, void* stream);
// Later work on the stream waits for the event, as that was last recorded.
void wait(void* stream, void* event);

// `left` [rows, depth] times `right` [depth, columns], summed in float32. A side that is transposed
// is stored the other way round.
struct Product {
  const char *left, *right;
  char* out;
  std::span<char> scratch;
  int rows, columns, depth;
  bool left_transposed, right_transposed;
  Dtype dtype, out_dtype;
  int multiprocessors;  // that it may count on, or 0 for all
};

void multiply(const Product& product, void* stream);

// These run on the null stream, and return when it is idle.
void fill(void* to, int byte, size_t bytes);
void copy(void* to, const void* from, size_t bytes);

void synchronize();

// Zeroed host memory that every GPU can reach at the same address. It is never freed.
void* allocate_mapped(size_t bytes);

// A block's dynamic shared memory: a matmul's stages, a stashed row, an owner's sums, or a
// pipeline's reads and a team's totals.
constexpr int shared_bytes(const Spec& s) {
  if (s.box_rows) return MatmulMemory(s).bytes;
  if (s.rows == Rows::kGeneral && s.norm && s.columns <= kSharedRowColumns) {
    return round_up(s.columns, 8) * sizeof(float);
  }
  return (s.holds_sums() ? 2 : s.depth + s.total_words()) * s.threads * s.vectors * kWordBytes;
}

}  // namespace car::runtime
