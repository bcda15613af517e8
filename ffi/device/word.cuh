// The small value types that device code passes around.
#pragma once

#include "shared/params.h"

#define CAR_UNLIKELY(condition) __builtin_expect(bool(condition), false)

namespace car {

// Indexed only by unrolled loops, so that it stays in registers.
template <class V, int kSize>
struct Array {
  V at[kSize];

  V& operator[](int i) { return at[i]; }
  const V& operator[](int i) const { return at[i]; }
};

// The unit of every load, store and poll.
using Word = Array<uint32_t, 4>;

// When a stored line should leave the L2 cache.
enum class Evict { kNormally, kFirst, kLast };

inline Word filled(uint32_t part) { return {{part, part, part, part}}; }

template <class To, class From>
inline To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

}  // namespace car
