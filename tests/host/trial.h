// One random call of the stress program: its operands on every rank, and its right results.
#pragma once

#include <cuda_bf16.h>

#include <random>
#include <string>
#include <vector>

#include "host/group.h"

namespace car {

struct Route {
  const char* exchange;
  bool sharded;
};

class Trial {
 public:
  Trial(Route route, int world, std::mt19937_64& random);

  Launch launch(const Group& group, int rank);
  // Empty if all of this rank's results are right.
  std::string mistake(int rank) const;
  std::string describe() const;

 private:
  using Values = std::vector<__nv_bfloat16>;
  struct Operands {
    Values x, residual, out_residual, out_norm;
  };

  std::vector<float> over_the_wire(std::vector<float> values) const;
  std::vector<float> sum() const;
  // Where an element of the whole residual is in this rank's, or -1.
  int64_t kept_at(int rank, int64_t element) const;

  Route route_;
  const Exchange& exchange_;
  int world_, rows_, columns_;
  bool norm_;
  uint32_t second_island_ = 0;
  std::optional<Shape> shape_;
  Values residual_;
  std::vector<Operands> ranks_;
};

}  // namespace car
