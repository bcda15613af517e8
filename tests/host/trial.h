// One random call of the stress program: its operands on every rank, and its right results.
#pragma once

#include <cuda_bf16.h>

#include <cmath>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "host/group.h"

namespace car {

class Trial {
 public:
  virtual ~Trial() = default;

  virtual Launch launch(const Group& group, int rank) = 0;
  // Empty if all of this rank's results are right.
  virtual std::string mistake(int rank) const = 0;
  virtual std::string describe() const = 0;

 protected:
  using Values = std::vector<__nv_bfloat16>;

  static constexpr float kEps = 1e-6f;
  // Few multiprocessors make each block loop over many rows.
  static constexpr Limits kLimits{
      .multiprocessors = 1, .clusters = true, .dependent_launch = false};

  static int up_to(int most, std::mt19937_64& random) { return 1 + random() % most; }
  static float to_bf16(float v) { return __nv_bfloat16(v); }
  static char* bytes(Values& values) { return reinterpret_cast<char*>(values.data()); }

  static Values draw(size_t count, std::mt19937_64& random) {
    Values values(count);
    for (auto& v : values) v = (up_to(4001, random) - 2001) / 256.0f;
    return values;
  }

  // Within one step of bfloat16.
  static bool is_near(float got, float want) {
    return std::abs(got - want) <= std::abs(want) / 128;
  }

  static std::string wrong(int rank, const std::string& what, int at, float got, float want) {
    return "rank " + std::to_string(rank) + " has " + std::to_string(got) + " for " +
           std::to_string(want) + " at element " + std::to_string(at) + " of " + what;
  }
};

struct Route {
  const char* exchange;
  bool sharded = false;
  Halves halves = Halves::kBoth;
  bool leaves = false;
};

// A call on one array, and one on several.
std::unique_ptr<Trial> row_trial(Route route, int world, std::mt19937_64& random);
std::unique_ptr<Trial> leaf_trial(Route route, int world, std::mt19937_64& random);

}  // namespace car
