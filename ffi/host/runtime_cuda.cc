#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>

#include "host/runtime.h"

namespace car::runtime {
namespace {

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string(action) + " failed: " + cudaGetErrorString(status));
}

int attribute(cudaDeviceAttr which) {
  int device = 0, value = 0;
  check(cudaGetDevice(&device), "finding the current GPU");
  check(cudaDeviceGetAttribute(&value, which, device), "reading a GPU attribute");
  return value;
}

const void* address(const auto& kernel) { return reinterpret_cast<const void*>(kernel.function); }

void reserve_shared_memory(const void* function, int bytes) {
  check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "reserving shared memory");
}

void launch_function(const void* function, const Grid& grid, const void* params, void* stream) {
  cudaLaunchAttribute attributes[3] = {};
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(grid.blocks, grid.ranks);
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(stream);
  config.attrs = attributes;
  if (grid.cluster > 1) {
    cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {unsigned(grid.cluster), 1, 1};
  }
  if (grid.dependent_launch) {
    cudaLaunchAttribute& early = attributes[config.numAttrs++];
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.beside_product) {
    cudaLaunchAttribute& room = attributes[config.numAttrs++];
    room.id = cudaLaunchAttributePreferredSharedMemoryCarveout;
    room.val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
  }
  void* arguments[] = {const_cast<void*>(params)};
  check(cudaLaunchKernelExC(&config, function, arguments), "launching the kernel");
}

// The first that knows a launch's preference for shared memory.
constexpr int kProductsDriver = 12050;

}  // namespace

Device load(const KernelTable& kernels, std::span<const ProductKernel> products) {
  cudaFuncAttributes attributes = {};
  for (const Kernel& kernel : kernels) {
    check(cudaFuncGetAttributes(&attributes, address(kernel)), "loading the kernels");
    if (kernel.key.rows != Rows::kGeneral && kernel.key.pass != Pass::kBackward) continue;
    reserve_shared_memory(address(kernel), kSharedRowColumns * sizeof(float));
  }
  int driver = 0;
  check(cudaDriverGetVersion(&driver), "reading the driver's version");
  // What counts is the architecture that the code is for, which may be older than the card's.
  const bool hopper = attributes.ptxVersion >= 90;
  const int room = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  auto fits = [&](const ProductKernel& kernel) { return kernel.shape.shared_bytes() < room; };
  const bool multiplies =
      hopper && driver >= kProductsDriver && std::ranges::all_of(products, fits);
  for (const ProductKernel& kernel : products.first(multiplies ? products.size() : 0)) {
    check(cudaFuncGetAttributes(&attributes, address(kernel)), "loading the kernels");
    reserve_shared_memory(address(kernel), kernel.shape.shared_bytes());
  }
  return {attribute(cudaDevAttrMultiProcessorCount), hopper, multiplies};
}

void launch(const Kernel& kernel, const Grid& grid, const Params& params, void* stream) {
  launch_function(address(kernel), grid, &params, stream);
}

void launch(const ProductKernel& kernel, const Grid& grid, const ProductParams& params,
            void* stream) {
  launch_function(address(kernel), grid, &params, stream);
}

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status;
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status), "querying the stream");
  return status != cudaStreamCaptureStatusNone;
}

void fill(void* to, int byte, size_t bytes) {
  check(cudaMemsetAsync(to, byte, bytes, nullptr), "filling the workspace");
  check(cudaStreamSynchronize(nullptr), "filling the workspace");
}

void copy(void* to, const void* from, size_t bytes) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, nullptr), "reaching the workspace");
  check(cudaStreamSynchronize(nullptr), "reaching the workspace");
}

void synchronize() { check(cudaDeviceSynchronize(), "waiting for the GPU"); }

void* allocate_mapped(size_t bytes) {
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, bytes, cudaHostAllocMapped | cudaHostAllocPortable),
        "allocating mapped host memory");
  return std::memset(memory, 0, bytes);
}

int cuda_version() { return CUDART_VERSION; }

}  // namespace car::runtime
