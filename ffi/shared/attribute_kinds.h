// How an attribute of the custom call is declared: its name, the value that it takes when absent,
// what it may be, and the first version of the call that has it.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

namespace car::attribute {

// An int64.
struct Integer {
  const char* name;
  std::optional<int64_t> otherwise;  // it is required if this is empty
  int64_t least = 0, most = 1;
  int since = 1;
};

// A float32.
struct Real {
  const char* name;
  float otherwise;
  int since = 1;
};

// A string.
struct Text {
  const char* name;
  const char* otherwise;  // it is required if this is null
  int since = 1;
};

// A string that stands for an enumerator. `names` are in the enum's order, the default first.
struct Choice {
  const char* name;
  std::span<const char* const> names;
  int since = 1;
};

}  // namespace car::attribute
