// The few things that the host code asks of a GPU. Each acts on the thread's current context, and
// throws std::runtime_error if it fails. The tests implement them a second time, on CPU threads.
#pragma once

#include <cstddef>
#include <span>

#include "shared/kernel_table.h"
#include "shared/product_params.h"

namespace car::runtime {

struct Device {
  int multiprocessors;
  bool hopper;    // or later: it has clusters and programmatic dependent launch
  bool products;  // it also has the shared memory for those kernels
};

struct Grid {
  int blocks, ranks, threads, cluster;
  int shared_bytes;
  bool dependent_launch;
  // A multiprocessor divides its cache and its shared memory anew only when it is empty.
  bool beside_product = false;
};

// Loads every kernel now. A lazy load could block behind a peer's kernel that waits for us.
Device load(const KernelTable& kernels, std::span<const ProductKernel> products = {});

// For a kernel of Rows::kLeaves, `params` must be LeafParams.
void launch(const Kernel& kernel, const Grid& grid, const Params& params, void* stream);
void launch(const ProductKernel& kernel, const Grid& grid, const ProductParams& params,
            void* stream);
bool is_capturing(void* stream);

// These run on the null stream, and return when it is idle.
void fill(void* to, int byte, size_t bytes);
void copy(void* to, const void* from, size_t bytes);

void synchronize();

// Zeroed host memory that every GPU can reach at the same address. It is never freed.
void* allocate_mapped(size_t bytes);

// The toolkit that built the kernels, as 1000 * major + 10 * minor.
int cuda_version();

}  // namespace car::runtime
