// A sharded residual whose rows reach their owners on the FP8 wire.
#pragma once

#include "device/exchange/fp8_scatter.cuh"
#include "device/exchange/sharded.cuh"

namespace car {

using ShardedFp8 = ShardedBy<PushFp8ToOwner>;

}  // namespace car
