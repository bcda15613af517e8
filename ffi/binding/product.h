// A matmul beside an exchange. cuBLAS shares its tiles out among all multiprocessors beforehand, so
// unless it is told of those that the exchange holds, it waits for them and takes twice as long.
#pragma once

#include "binding/buffers.h"
#include "host/runtime.h"

namespace car::binding {

// `buffers` are the two sides, the result and scratch. Throws std::invalid_argument unless they
// fit.
runtime::Product product_of(Attributes attributes, std::span<Buffer> buffers,
                            const runtime::Device& device);

}  // namespace car::binding
