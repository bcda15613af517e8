// The types of a row program's values, operands and results.
#pragma once

#include "shared/basics.h"

namespace car {

// The first three are in the order of Dtype.
enum class Type : uint8_t { kBfloat16, kFloat16, kFloat32, kE4m3, kInt32, kInt8, kBool };

constexpr bool is_float(Type type) { return type <= Type::kE4m3; }

constexpr int bytes_of(Type type) {
  return type <= Type::kFloat16 ? 2 : type == Type::kFloat32 || type == Type::kInt32 ? 4 : 1;
}

constexpr int kMaxProgramInputs = 16;
constexpr int kMaxProgramResults = 8;
constexpr int kMaxTotals = 2;

}  // namespace car
