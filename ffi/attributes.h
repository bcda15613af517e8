// A custom call's attributes, and checking its buffers against them. Python has checked all this
// already, but a call may come from a stored program or be built by hand.
#pragma once

#include <array>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "group.h"

namespace car {

constexpr int64_t kAttributeVersion = 1;

enum class Element { kBfloat16, kFloat16, kFloat32, kInt32, kUint32, kE4m3, kE8m0, kE2m1, kOther };

struct Buffer {
  char* data;
  Element element;
  int64_t count;
};

// Each getter throws std::invalid_argument if the attribute is missing or of another type.
struct AttributeReader {
  std::function<int64_t(const char*)> integer;
  std::function<float(const char*)> real;
  std::function<std::string(const char*)> text;
};

class Attributes {
 public:
  static constexpr size_t kMaxBuffers = 20;

  // Both throw std::invalid_argument, naming what is wrong.
  explicit Attributes(const AttributeReader& read);
  // `buffers` are the operands, then the results. The group's part of `peers` is left unset.
  Call bind(std::span<const Buffer> buffers, size_t operands) const;

  std::string description, group;
  NamedExchange exchange;
  uint32_t world;
  int ranks;

 private:
  enum Role {
    kX,
    kExpertWeights,
    kExpertCount,
    kExpertIndices,
    kShared,
    kBias,
    kPreWeight,
    kResidual,
    kWeight,
    kScale,
    kPartition,
    kSum,
    kNorm,
    kResidualOut,
    kQuant,
    kScales,
    kScratch,
    kRoles,
  };
  struct Slot {
    int index = -1;
    bool stacked = false;
  };
  class Binder;

  bool has(Role role) const { return slots_[role].index >= 0; }
  void read_roles(const AttributeReader& read);
  void check_roles() const;

  Call call_;
  std::array<Slot, kRoles> slots_;
  size_t operands_ = 0, buffers_ = 0;
  bool sharded_;
};

}  // namespace car
