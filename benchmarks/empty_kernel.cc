// The least that an FFI call can cost: a handler that launches a kernel with no instructions.
// It uses XLA's C interface and finds the driver at run time, so any C++ compiler builds it.

#include <dlfcn.h>

#include "xla/ffi/api/c_api.h"

namespace {

constexpr char kPtx[] = ".version 7.0\n.target sm_80\n.address_size 64\n.entry empty() { ret; }\n";

template <typename... Arguments>
auto Driver(const char* name) {
  static void* library = dlopen("libcuda.so.1", RTLD_NOW);
  return reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name));
}

void* LoadKernel() {
  void *module = nullptr, *kernel = nullptr;
  Driver<void**, const char*>("cuModuleLoadData")(&module, kPtx);
  Driver<void**, void*, const char*>("cuModuleGetFunction")(&kernel, module, "empty");
  return kernel;
}

bool AnswersMetadata(XLA_FFI_CallFrame* frame) {
  auto* extension = frame->extension_start;
  if (!extension || extension->type != XLA_FFI_Extension_Metadata) return false;
  XLA_FFI_Metadata* metadata = reinterpret_cast<XLA_FFI_Metadata_Extension*>(extension)->metadata;
  metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                           XLA_FFI_API_MINOR};
  metadata->traits = 0;
  metadata->state_type_id = XLA_FFI_TypeId{0};
  return true;
}

}  // namespace

extern "C" XLA_FFI_Error* EmptyOnCpu(XLA_FFI_CallFrame* frame) {
  AnswersMetadata(frame);
  return nullptr;
}

extern "C" XLA_FFI_Error* EmptyOnGpu(XLA_FFI_CallFrame* frame) {
  if (AnswersMetadata(frame)) return nullptr;
  XLA_FFI_Stream_Get_Args stream = {XLA_FFI_Stream_Get_Args_STRUCT_SIZE, nullptr, frame->ctx,
                                    nullptr};
  if (XLA_FFI_Error* error = frame->api->XLA_FFI_Stream_Get(&stream)) return error;
  static void* kernel = LoadKernel();
  static auto launch =
      Driver<void*, int, int, int, int, int, int, int, void*, void**, void**>("cuLaunchKernel");
  if (launch(kernel, 1, 1, 1, 32, 1, 1, 0, stream.stream, nullptr, nullptr) == 0) return nullptr;
  XLA_FFI_Error_Create_Args failure = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr,
                                       "the empty kernel did not launch",
                                       XLA_FFI_Error_Code_INTERNAL};
  return frame->api->XLA_FFI_Error_Create(&failure);
}
