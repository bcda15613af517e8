// The compiled instantiations of the kernel.
#pragma once

#include <vector>

#include "params.h"

namespace car {

struct KernelKey {
  ExchangeKind exchange;
  Dtype dtype;
  int vectors;  // for each thread
  bool lean, general, one_row;
  int world;  // 0 is any

  bool operator==(const KernelKey&) const = default;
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
void add_pull_kernels(KernelTable&);
void add_two_shot_kernels(KernelTable&);
void add_sharded_kernels(KernelTable&);
void add_fp8_wire_kernels(KernelTable&);

inline const KernelTable& kernel_table() {
  static const KernelTable table = [] {
    KernelTable all;
    for (auto add : {add_local_kernels, add_one_shot_kernels, add_pull_kernels,
                     add_two_shot_kernels, add_sharded_kernels, add_fp8_wire_kernels}) {
      add(all);
    }
    return all;
  }();
  return table;
}

}  // namespace car
