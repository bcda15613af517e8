// A libnvidia-ml.so.1 that gives every GPU an H100's NVLinks, without which XLA does not use its
// own collective kernels. Every other answer comes from REAL_DRIVER.
#include <dlfcn.h>
#include <stdint.h>

enum { kSuccess = 0, kUnsignedInt = 1, kLinkCountField = 91, kLinks = 18 };

// nvmlFieldValue_t
struct Field {
  unsigned id, scope;
  int64_t timestamp, latency;
  int type, status;
  uint64_t value;
};

int nvmlDeviceGetFieldValues(void* device, int count, struct Field* fields) {
  if (count == 1 && fields->id == kLinkCountField) {
    *fields = (struct Field){.id = kLinkCountField, .type = kUnsignedInt, .value = kLinks};
    return kSuccess;
  }
  void* real = dlsym(dlopen(REAL_DRIVER, RTLD_NOW), "nvmlDeviceGetFieldValues");
  return ((int (*)(void*, int, struct Field*))real)(device, count, fields);
}

int nvmlDeviceGetNvLinkState(void* device, unsigned link, int* active) {
  *active = link < kLinks;
  return kSuccess;
}

int nvmlDeviceGetNvLinkCapability(void* device, unsigned link, int capability, unsigned* has) {
  *has = link < kLinks;
  return kSuccess;
}
