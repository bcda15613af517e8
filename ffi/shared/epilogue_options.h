// The epilogue's scalar options, as kernels read them, and the attribute that sets each.
#pragma once

#include "shared/attribute_kinds.h"

namespace car {

constexpr int64_t kMaxColumns = 1 << 28;

enum class Quant : uint8_t { kNone, kFp8, kDynamicFp8, kMxFp8, kNvFp4 };
constexpr const char* kQuantNames[] = {"none", "fp8", "dynamic_fp8", "mxfp8", "nvfp4"};

// Every kernel reads these, so they lie among Params' first 128 bytes, where little room is left.
struct CommonOptions {
  float eps, weight_offset;
  bool norm;  // follows from the results: false if the call asks for `sum`
  bool round_before_weight, swizzled;
  Quant quant;

  template <class Reader>
  void read(Reader& read) {
    eps = read.real({.name = "eps", .otherwise = 1e-6f});
    weight_offset = read.real({.name = "weight_offset", .otherwise = 0});
    round_before_weight = read.integer({.name = "round_before_weight", .otherwise = 0, .most = 1});
    swizzled = read.integer({.name = "swizzled", .otherwise = 0, .most = 1});
    quant = Quant(read.choice({.name = "quant", .names = kQuantNames}));
  }
};

// Only kernels with the matching feature read these. A new option belongs here.
struct FullOptions {
  uint32_t quant_block;
  bool wide_norm;  // the norm is stored and quantised in float32, and never rounded to x's dtype

  template <class Reader>
  void read(Reader& read, int64_t usual_block) {
    quant_block =
        read.integer({.name = "quant_block", .otherwise = usual_block, .most = kMaxColumns});
    wide_norm = read.integer({.name = "wide_norm", .otherwise = 0, .most = 1, .since = 2});
  }
};

}  // namespace car
