#include "exchange/local.cuh"
#include "kernel.cuh"

void car::add_local_kernels(KernelTable& table) {
  add_any_call<Local>(table);
  add_full<Local, false, 1>(table);
  add_lean<Local, 1, 1024, 1024, true>(table);
  add_lean<Local, 2, 512, 1024, true>(table);
  add_lean<Local, 4, 256, 768, true>(table);
}
