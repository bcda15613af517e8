# The real kernels, handlers and module, compiled for the host.
cmake_minimum_required(VERSION 3.24...4.1)
project(emulator LANGUAGES CXX)
include(../../ffi/sources.cmake)

find_in_package(CUDA_HEADER nvidia cu13/include/cuda_fp8.h)
cmake_path(GET CUDA_HEADER PARENT_PATH CUDA_INCLUDE_DIR)

set_source_files_properties(${KERNEL_SOURCES} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "-xc++")
add_library(kernels STATIC ${KERNEL_SOURCES} ${LAUNCH_SOURCES} machine.cc)
target_include_directories(kernels PUBLIC . "${FFI_DIR}")
target_include_directories(kernels SYSTEM PUBLIC "${CUDA_INCLUDE_DIR}")
target_compile_options(kernels PUBLIC -O1 -ffp-contract=off -fno-strict-aliasing)

nanobind_add_module(_ffi NOMINSIZE NB_DOMAIN emulator ${MODULE_SOURCES})
target_include_directories(_ffi SYSTEM PRIVATE "${XLA_INCLUDE_DIR}")
target_link_libraries(_ffi PRIVATE kernels)
target_link_options(_ffi PRIVATE LINKER:-Bsymbolic)

add_subdirectory(../host host EXCLUDE_FROM_ALL)
