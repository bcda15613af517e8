// The kernels that a call would have on a GPU that is not at hand.
#pragma once

#include <string>
#include <vector>

#include "binding/custom_call.h"

namespace car::binding {

// Of each buffer, only the type matters. A rank has the whole GPU, and the ranks of a launch share
// it.
std::vector<std::string> sources_of(Attributes attributes, std::vector<Buffer> buffers,
                                    size_t operands, bool aside, const runtime::Device& device,
                                    uint32_t workspace_bytes);

}  // namespace car::binding
