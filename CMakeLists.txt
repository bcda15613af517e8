cmake_minimum_required(VERSION 3.26...4.1)
project(jax_custom_ar LANGUAGES CXX)
include(ffi/sources.cmake)

# The compiler comes from NVIDIA's wheels, unless JAX_CUSTOM_AR_NVCC names another.
if(DEFINED ENV{JAX_CUSTOM_AR_NVCC})
  set(NVCC "$ENV{JAX_CUSTOM_AR_NVCC}")
else()
  find_in_package(NVCC nvidia cu13/bin/nvcc)
endif()
cmake_path(GET NVCC PARENT_PATH NVCC_DIR)
set(CMAKE_CUDA_COMPILER "${NVCC}")
set(CMAKE_CUDA_FLAGS_INIT "-L${NVCC_DIR}/../lib")
set(CMAKE_CUDA_STANDARD 20)
# With a static runtime the module imports on a machine that has no driver.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)

set(ARCHITECTURES 80 89 90a 100f 110f 120f)
if(NOT "$ENV{JAX_CUSTOM_AR_ARCHITECTURES}" STREQUAL "")
  string(REGEX MATCHALL "[0-9]+[af]?" ARCHITECTURES "$ENV{JAX_CUSTOM_AR_ARCHITECTURES}")
endif()
list(TRANSFORM ARCHITECTURES REPLACE ".+" "-gencode=arch=compute_\\0,code=sm_\\0")
# On a card that has no machine code here, the driver compiles the oldest architecture's PTX.
list(TRANSFORM ARCHITECTURES REPLACE "code=sm_80" "code=[sm_80,compute_80]")
# Code that is compressed for size needs driver 550, and CUDA 12 runs on older ones.
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
  set(COMPRESSION --compress-mode=size)
else()
  set(COMPRESSION -Xfatbin=-compress-all)
  list(FILTER ARCHITECTURES EXCLUDE REGEX "sm_110")  # which CUDA 12 does not know
endif()

add_library(kernels STATIC ${KERNEL_SOURCES} ${LAUNCH_SOURCES} ffi/host/runtime_cuda.cc)
target_include_directories(kernels PUBLIC ffi)
target_include_directories(kernels SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_directories(kernels PUBLIC "${NVCC_DIR}/../lib")
target_compile_options(kernels PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:${ARCHITECTURES};--expt-relaxed-constexpr;${COMPRESSION}>")
set_target_properties(kernels PROPERTIES CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden)

nanobind_add_module(_ffi STABLE_ABI NOMINSIZE ${MODULE_SOURCES})
target_include_directories(_ffi SYSTEM PRIVATE "${XLA_INCLUDE_DIR}")
target_link_libraries(_ffi PRIVATE kernels)
# Our copy of the CUDA runtime must not answer for anyone else's.
target_link_options(_ffi PRIVATE "LINKER:--exclude-libs,ALL")
install(TARGETS _ffi LIBRARY DESTINATION jax_custom_ar)

if(FLASHINFER_DATA)
  add_subdirectory(benchmarks/peer)
endif()
if(CLIFFS_DRIVER)
  add_subdirectory(benchmarks/cliffs EXCLUDE_FROM_ALL)
endif()
if(LINK_DRIVER)
  add_subdirectory(benchmarks/link EXCLUDE_FROM_ALL)
endif()
if(LAYER_DRIVER)
  add_subdirectory(benchmarks/layer EXCLUDE_FROM_ALL)
endif()
