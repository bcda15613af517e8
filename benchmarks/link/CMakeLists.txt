# Added by the top-level CMakeLists.txt when LINK_DRIVER is set: the driver of benchmarks/cliffs,
# with its own copy of the kernels.
add_executable(link_driver ../cliffs/driver.cc ../cliffs/options.cc ${KERNEL_SOURCES}
                           ${LAUNCH_SOURCES} "${FFI_DIR}/host/runtime_cuda.cc")
target_include_directories(link_driver PRIVATE . "${FFI_DIR}")
target_include_directories(link_driver SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_directories(link_driver PRIVATE "${NVCC_DIR}/../lib")
target_compile_options(link_driver PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:${ARCHITECTURES};--expt-relaxed-constexpr>")
