// What a driver gives the harness, which does the rounds, the medians and the report.
#pragma once

#include <cuda_runtime_api.h>

#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

struct Request {
  std::string exchange;  // ours, such as one_shot, two_shot or none
  std::string pattern;
  int world, rows, columns;
  std::vector<std::string> words;  // each driver gives these its own meaning
  bool sweep;                      // whether to add our other launch shapes to the one we choose
};

using Description = std::map<std::string, std::string>;

// The contenders on one case. Only one race exists at a time.
class Race {
 public:
  virtual ~Race() = default;
  virtual std::vector<Description> contenders() const = 0;
  // Records the contender's graphs. Throws if its results are wrong.
  virtual void start(size_t contender) = 0;
  // The µs of a call, by CUDA's events around a graph of chained calls.
  virtual float sample(size_t contender) = 0;
};

std::unique_ptr<Race> make_race(const Request&);

// Lets a later race's kernels compile while earlier ones are timed.
void foresee(const Request&);
