// The compiled instantiations of the kernel.
#pragma once

#include <vector>

#include "params.h"

namespace car {

// What a kernel can do beyond a plain source, the norm and FP8. One without a feature is shorter
// and needs fewer registers, and at decode sizes a jump over unused code is a measurable cache
// miss.
enum Features : unsigned {
  kSlim = 0,
  kBlockScales = 1,  // NVFP4 and MXFP8
  kExpertSum = 2,
  kExpertGather = 4,
  kRare = 8,  // float32, a bias, a second norm, DynamicFP8 and multicast
  kFull = 15,
};

// How a kernel holds a row, and how many it takes.
enum class Rows {
  kOne,      // in registers, with a team for each row, so that it is straight-line code
  kMany,     // in registers
  kGeneral,  // in shared memory or scratch, at any width and alignment
};

struct KernelKey {
  ExchangeKind exchange;
  Dtype dtype;
  int vectors;  // for each thread
  unsigned features;
  Rows rows;
  int world;  // 0 is any
};

struct Kernel {
  void (*function)(Params);
  KernelKey key;
  int max_threads;
  int resident_threads;  // that are sure to fit on one multiprocessor
};

using KernelTable = std::vector<Kernel>;

// One for each file in instances/.
void add_local_kernels(KernelTable&);
void add_one_shot_kernels(KernelTable&);
void add_decode_kernels(KernelTable&);
void add_pull_kernels(KernelTable&);
void add_two_shot_kernels(KernelTable&);
void add_sharded_kernels(KernelTable&);
void add_fp8_wire_kernels(KernelTable&);

inline const KernelTable& kernel_table() {
  static const KernelTable table = [] {
    KernelTable all;
    for (auto add : {add_local_kernels, add_one_shot_kernels, add_decode_kernels, add_pull_kernels,
                     add_two_shot_kernels, add_sharded_kernels, add_fp8_wire_kernels}) {
      add(all);
    }
    return all;
  }();
  return table;
}

}  // namespace car
