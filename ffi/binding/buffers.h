// Turns a call's buffers into Tensors, once their dtypes and sizes are what the kernel will assume.
#pragma once

#include <span>

#include "binding/roles.h"
#include "shared/params.h"

namespace car::binding {

enum class Element {
  kBfloat16,
  kFloat16,
  kFloat32,
  kInt32,
  kUint32,
  kE4m3,
  kE8m0,
  kE2m1,
  kInt8,
  kBool,
  kOther
};

// The two enums start alike.
constexpr Element element_of(Dtype dtype) { return Element(dtype); }

// The address of a buffer that has none: it is empty, or its program has yet to run.
inline char* const kNowhere = reinterpret_cast<char*>(256);

struct Buffer {
  char* data;
  Element element;
  int64_t count;
};

// Counts are for one rank. A role that the call lacks has no elements, and a null Tensor.
class Buffers {
 public:
  Buffers(std::span<const Buffer> buffers, int ranks) : buffers_(buffers), ranks_(ranks) {}

  Element element(const Role& role) const {
    return role ? buffers_[role.index].element : Element::kOther;
  }
  int64_t count(const Role& role) const {
    return role ? buffers_[role.index].count / copies(role) : 0;
  }

  Tensor tensor(const Role& role, Element wanted, int64_t count, int alignment = 0) const;
  // An operand of `dtype`, or of float32.
  Tensor floats(const Role& role, Dtype dtype, int64_t count, Stored& stored) const;
  // All of an operand, of any size and known dtype.
  std::span<const char> bytes(const Role& role) const;

 private:
  int copies(const Role& role) const { return role.stacked ? ranks_ : 1; }

  std::span<const Buffer> buffers_;
  int ranks_;
};

}  // namespace car::binding
