cmake_minimum_required(VERSION 3.26...4.1)
project(jax_custom_ar LANGUAGES CXX)
include(ffi/sources.cmake)

# The module is host code alone. It takes the driver's types from cuda.h, and links to no CUDA library.
find_in_package(CUDA_HEADER nvidia cu13/include/cuda.h)
cmake_path(GET CUDA_HEADER PARENT_PATH CUDA_INCLUDE_DIR)

add_library(launches STATIC ${LAUNCH_SOURCES} ffi/host/runtime_cuda.cc ffi/host/runtime_cublas.cc)
target_include_directories(launches PUBLIC ffi)
target_include_directories(launches SYSTEM PUBLIC "${CUDA_INCLUDE_DIR}")
target_link_libraries(launches PUBLIC ${CMAKE_DL_LIBS})
set_target_properties(launches PROPERTIES CXX_VISIBILITY_PRESET hidden)

nanobind_add_module(_ffi STABLE_ABI NOMINSIZE ${MODULE_SOURCES})
target_include_directories(_ffi SYSTEM PRIVATE "${XLA_INCLUDE_DIR}")
target_link_libraries(_ffi PRIVATE launches)
install(TARGETS _ffi LIBRARY DESTINATION jax_custom_ar)

if(BENCHMARK_DRIVERS)
  add_subdirectory(benchmarks/native EXCLUDE_FROM_ALL)
endif()
