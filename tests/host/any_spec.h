// For host code that borrows device functions, none of which depends on the rest of a Spec.
#pragma once

#include "shared/spec.h"

#ifndef DTYPE
#define DTYPE kBfloat16
#endif

namespace car {
constexpr Spec kSpec{.dtype = Dtype::DTYPE, .vectors = 1, .threads = 32, .cluster = 1, .world = 2};
}
