# The real handlers and module, over a GPU made of CPU threads. Kernels are compiled as they are called.
cmake_minimum_required(VERSION 3.24...4.1)
project(emulator LANGUAGES CXX)
include(../../ffi/sources.cmake)

find_in_package(CUDA_HEADER nvidia cu13/include/cuda_fp8.h)
cmake_path(GET CUDA_HEADER PARENT_PATH CUDA_INCLUDE_DIR)

add_library(launches OBJECT ${LAUNCH_SOURCES} instructions.cc machine.cc product.cc)
target_include_directories(launches PUBLIC . "${FFI_DIR}")
target_include_directories(launches SYSTEM PUBLIC "${CUDA_INCLUDE_DIR}")
target_compile_options(launches PUBLIC -O1 -ffp-contract=off -fno-strict-aliasing)

nanobind_add_module(_ffi NOMINSIZE NB_DOMAIN emulator ${MODULE_SOURCES})
target_include_directories(_ffi SYSTEM PRIVATE "${XLA_INCLUDE_DIR}")
target_link_libraries(_ffi PRIVATE launches)
target_link_options(_ffi PRIVATE LINKER:-Bsymbolic)

add_subdirectory(../host host EXCLUDE_FROM_ALL)
