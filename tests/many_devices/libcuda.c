// A libcuda.so.1 that shows GPU 0 as DEVICES devices, each with a context of its own.
// Every other symbol comes from REAL_DRIVER, which this library is linked to under another name.
#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

enum { kSuccess = 0, kInvalidDevice = 101, kLocationIsDevice = 1 };

#define REAL(name, ...) ((int (*)(__VA_ARGS__))dlsym(dlopen(REAL_DRIVER, RTLD_NOW), name))

// All ordinals have one device handle, so a context goes to the ordinal its thread last asked for.
static __thread int last_ordinal;
static void* contexts[DEVICES];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

int cuDeviceGetCount(int* count) {
  int status = REAL("cuDeviceGetCount", int*)(count);
  if (status == kSuccess && *count > 0) *count = DEVICES;
  return status;
}

int cuDeviceGet(int* device, int ordinal) {
  if (ordinal < 0 || ordinal >= DEVICES) return kInvalidDevice;
  last_ordinal = ordinal;
  return REAL("cuDeviceGet", int*, int)(device, 0);
}

static int create(void** context, int device) {
  // The CUDA runtime may make the primary context current, and XLA must recognise it then.
  if (last_ordinal == 0) return REAL("cuDevicePrimaryCtxRetain", void**, int)(context, device);
  int status = REAL("cuCtxCreate_v2", void**, unsigned, int)(context, 0, device);
  void* popped;
  return status == kSuccess ? REAL("cuCtxPopCurrent_v2", void**)(&popped) : status;
}

int cuDevicePrimaryCtxRetain(void** context, int device) {
  pthread_mutex_lock(&lock);
  int status = contexts[last_ordinal] ? kSuccess : create(&contexts[last_ordinal], device);
  *context = contexts[last_ordinal];
  pthread_mutex_unlock(&lock);
  return status;
}

int cuDevicePrimaryCtxRelease_v2(int device) { return kSuccess; }

int cuDeviceCanAccessPeer(int* can, int device, int peer) {
  *can = 1;
  return kSuccess;
}

int cuCtxEnablePeerAccess(void* peer, unsigned flags) { return kSuccess; }

// CUmemAccessDesc
struct Access {
  int type, device, flags;
};

// XLA opens each allocation to its peers by their ordinals.
int cuMemSetAccess(unsigned long long start, size_t bytes, const struct Access* to, size_t count) {
  int status = kSuccess;
  for (size_t i = 0; i < count && status == kSuccess; ++i) {
    struct Access one = to[i];
    if (one.type == kLocationIsDevice) one.device = 0;
    status = REAL("cuMemSetAccess", unsigned long long, size_t, struct Access*, size_t)(start, bytes, &one, 1);
  }
  return status;
}

// Instantiating a graph allocates, and on a node that can wait for the kernels of every peer
// device. Once a test names a late device, that one pauses and then does wait for them.
int many_devices_late = -1, many_devices_delays;

int cuGraphInstantiateWithFlags(void** executable, void* graph, unsigned long long flags) {
  void* current = 0;
  REAL("cuCtxGetCurrent", void**)(&current);
  if (many_devices_late >= 0 && current == contexts[many_devices_late]) {
    ++many_devices_delays;
    usleep(700 * 1000);
    for (int i = 0; i < DEVICES; ++i) {
      if (!contexts[i] || contexts[i] == current) continue;
      REAL("cuCtxSetCurrent", void*)(contexts[i]);
      REAL("cuCtxSynchronize", void)();
    }
    REAL("cuCtxSetCurrent", void*)(current);
  }
  return REAL("cuGraphInstantiateWithFlags", void**, void*, unsigned long long)(executable, graph,
                                                                                flags);
}
