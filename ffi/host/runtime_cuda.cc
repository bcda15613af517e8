// runtime.h through the driver alone, which is opened at its first use. So the module imports on a
// machine without one, and serves CUDA 12 and 13 alike.
#include <cuda.h>
#include <dlfcn.h>

#include <cstring>
#include <stdexcept>

#include "host/runtime.h"

namespace car::runtime {
namespace {

void* symbol(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (!driver) throw std::runtime_error("there is no NVIDIA driver");
  if (void* found = dlsym(driver, name)) return found;
  throw std::runtime_error(std::string("the NVIDIA driver is too old to have ") + name);
}

// cuda.h defines some names as macros for their versions, which the second step spells out.
#define CAR_SPELL(name) #name
#define CAR_DRIVER(name)                                                                  \
  [] {                                                                                    \
    static const auto found = reinterpret_cast<decltype(&name)>(symbol(CAR_SPELL(name))); \
    return found;                                                                         \
  }()

void check(CUresult status, const char* action) {
  if (status == CUDA_SUCCESS) return;
  const char* text = nullptr;
  CAR_DRIVER(cuGetErrorString)(status, &text);
  throw std::runtime_error(std::string(action) + " failed: " + (text ? text : "an unknown error"));
}

int attribute(CUdevice_attribute which) {
  CUdevice device = 0;
  int value = 0;
  check(CAR_DRIVER(cuCtxGetDevice)(&device), "finding the current GPU");
  check(CAR_DRIVER(cuDeviceGetAttribute)(&value, which, device), "reading a GPU attribute");
  return value;
}

// The first that knows a launch's preference for shared memory.
constexpr int kMatmulsDriver = 12050;

}  // namespace

uintptr_t context() {
  CUcontext current = nullptr;
  check(CAR_DRIVER(cuCtxGetCurrent)(&current), "finding the current GPU");
  return uintptr_t(current);
}

Device describe() {
  int driver = 0;
  check(CAR_DRIVER(cuDriverGetVersion)(&driver), "reading the driver's version");
  Device device{10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                    attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
                attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)};
  const int room = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  device.matmuls = device.since_hopper() && driver >= kMatmulsDriver && room > kMostMatmulBytes;
  return device;
}

Function load(const std::string& image, const std::string& name, const Spec& spec) {
  CUmodule module;
  CUfunction function;
  check(CAR_DRIVER(cuModuleLoadData)(&module, image.c_str()), "loading the kernel");
  // Under lazy loading, this is what brings the code to the GPU.
  check(CAR_DRIVER(cuModuleGetFunction)(&function, module, name.c_str()), "loading the kernel");
  check(CAR_DRIVER(cuFuncSetAttribute)(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                       shared_bytes(spec) * spec.bundled()),
        "reserving shared memory");
  return function;
}

void launch(Function function, const Spec& spec, const Grid& grid, const void* params,
            void* stream) {
  CUlaunchAttribute attributes[3] = {};
  CUlaunchConfig config = {.gridDimX = unsigned(grid.blocks / spec.bundled()),
                           .gridDimY = unsigned(grid.ranks),
                           .gridDimZ = 1,
                           .blockDimX = unsigned(spec.block_threads()),
                           .blockDimY = unsigned(spec.bundled()),
                           .blockDimZ = 1,
                           .sharedMemBytes = unsigned(shared_bytes(spec) * spec.bundled()),
                           .hStream = static_cast<CUstream>(stream),
                           .attrs = attributes};
  auto add = [&](CUlaunchAttributeID id) -> CUlaunchAttributeValue& {
    attributes[config.numAttrs].id = id;
    return attributes[config.numAttrs++].value;
  };
  const bool pairs = grid.in_pairs && spec.pipelined() && config.gridDimX % 2 == 0;
  if (const unsigned cluster = pairs ? 2 : spec.cluster; cluster > 1) {
    add(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim = {cluster, 1, 1};
  }
  if (grid.dependent_launch) {
    add(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
        .programmaticStreamSerializationAllowed = 1;
  }
  if (grid.beside_matmul) {
    add(CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT).sharedMemCarveout =
        CU_SHAREDMEM_CARVEOUT_MAX_SHARED;
  }
  void* arguments[] = {const_cast<void*>(params)};
  check(
      CAR_DRIVER(cuLaunchKernelEx)(&config, static_cast<CUfunction>(function), arguments, nullptr),
      "launching the kernel");
}

bool is_capturing(void* stream) {
  CUstreamCaptureStatus status;
  check(CAR_DRIVER(cuStreamIsCapturing)(static_cast<CUstream>(stream), &status),
        "querying the stream");
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

void* create_urgent_stream() {
  int least = 0, greatest = 0;
  CUstream stream;
  check(CAR_DRIVER(cuCtxGetStreamPriorityRange)(&least, &greatest), "creating a stream");
  check(CAR_DRIVER(cuStreamCreateWithPriority)(&stream, CU_STREAM_NON_BLOCKING, greatest),
        "creating a stream");
  return stream;
}

void* create_event() {
  CUevent event;
  check(CAR_DRIVER(cuEventCreate)(&event, CU_EVENT_DISABLE_TIMING), "creating an event");
  return event;
}

void record(void* event, void* stream) {
  check(CAR_DRIVER(cuEventRecord)(static_cast<CUevent>(event), static_cast<CUstream>(stream)),
        "recording an event");
}

void wait(void* stream, void* event) {
  check(
      CAR_DRIVER(cuStreamWaitEvent)(static_cast<CUstream>(stream), static_cast<CUevent>(event), 0),
      "waiting for an event");
}

void fill(void* to, int byte, size_t bytes) {
  check(CAR_DRIVER(cuMemsetD8Async)(CUdeviceptr(to), byte, bytes, nullptr),
        "filling the workspace");
  check(CAR_DRIVER(cuStreamSynchronize)(nullptr), "filling the workspace");
}

void copy(void* to, const void* from, size_t bytes) {
  check(CAR_DRIVER(cuMemcpyAsync)(CUdeviceptr(to), CUdeviceptr(from), bytes, nullptr),
        "reaching the workspace");
  check(CAR_DRIVER(cuStreamSynchronize)(nullptr), "reaching the workspace");
}

void synchronize() { check(CAR_DRIVER(cuCtxSynchronize)(), "waiting for the GPU"); }

void* allocate_mapped(size_t bytes) {
  void* memory = nullptr;
  check(CAR_DRIVER(cuMemHostAlloc)(&memory, bytes,
                                   CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_PORTABLE),
        "allocating mapped host memory");
  return std::memset(memory, 0, bytes);
}

}  // namespace car::runtime
