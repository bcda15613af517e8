#include "binding/preview.h"

#include <algorithm>

namespace car::binding {

std::vector<std::string> sources_of(Attributes attributes, std::vector<Buffer> buffers,
                                    size_t operands, bool aside, const runtime::Device& device,
                                    uint32_t workspace_bytes) {
  const CustomCall custom(std::move(attributes));
  Call call = custom.bind(buffers, operands);
  call.aside = aside;
  call.params.peers.workspace_bytes = workspace_bytes;
  Limits limits = whole(device);
  limits.multiprocessors = std::max(1, device.multiprocessors / call.ranks);
  limits.matmul_multiprocessors = device.matmuls ? device.multiprocessors : 0;
  std::vector<std::string> sources;
  for (const Kernel& kernel : Launch(call, limits).kernels()) sources.push_back(kernel.source());
  return sources;
}

}  // namespace car::binding
