// What the driver needs from each library.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

constexpr float kEps = 1e-6f;
constexpr float kFp8Scale = 0.02f;

// One rank's bfloat16 tensors.
struct Tensors {
  char *x, *residual, *weight, *scale, *out_residual, *out, *out_scales;
};

struct Case {
  std::string exchange;  // one_shot, two_shot or none
  std::string pattern;   // norm, fp8 or nvfp4
  int world, rows, columns;
  std::vector<Tensors> ranks;
};

struct Contender {
  std::string library, setting;
  bool pdl;
  int blocks;
  std::function<void(int rank, cudaStream_t)> launch;
};

// Each starts from a fresh workspace. `sweep` adds our other launch shapes to the one we choose.
std::vector<Contender> our_contenders(const Case&, int multiprocessors, bool sweep);
std::string our_failure();

// Every setting that keeps all ranks resident. Two-shot also gets grids of `our_blocks`.
std::vector<Contender> flashinfer_contenders(const Case&, int our_blocks);
