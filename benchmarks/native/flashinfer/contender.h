// What the driver needs from each library.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "../race.h"

constexpr float kEps = 1e-6f;
constexpr float kFp8Scale = 0.02f;

// One rank's bfloat16 tensors.
struct Tensors {
  char *x, *residual, *weight, *scale, *out_residual, *out;
  char* spare;  // with `out`, it takes turns as the x of our calls in place
};

struct Case {
  std::string exchange;  // ours: one_shot, two_shot or none
  std::string pattern;   // norm or fp8; with no exchange, also in_place or no_residual
  int world, rows, columns;
  std::string rivals;  // the strategies that FlashInfer may use: any, or two_shot
  std::vector<Tensors> ranks;

  // Then the GPU has room for kernels that start early, or whose grid is meant for all of it.
  bool is_small() const { return world * rows <= 32; }
  bool has_fused_peer() const {
    return (world == 2 || world == 4 || world == 8) && (pattern == "norm" || pattern == "fp8");
  }
};

struct Contender {
  std::string library, strategy, setting;
  bool pdl;
  int blocks;
  std::function<void(int rank, cudaStream_t)> launch;
};

// Each starts from a fresh workspace. `sweep` adds our other launch shapes to the one we choose.
std::vector<Contender> our_contenders(const Case&, int multiprocessors, bool sweep);
std::string our_failure();

// FlashInfer's. Its trtllm two-shot also gets grids of `our_blocks`.
std::vector<Contender> trtllm_contenders(const Case&, int our_blocks);
std::vector<Contender> mnnvl_contenders(const Case&, int multiprocessors);
std::vector<Contender> norm_contenders(const Case&);
