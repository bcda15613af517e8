# The benchmarks' C++ drivers, which the top-level CMakeLists.txt adds when BENCHMARK_DRIVERS is set.
# Each is a Python module, since its kernels come from the package's compiler: see drivers.py.
find_in_package(CUDA_RUNTIME nvidia cu13/lib/libcudart_static.a)

function(add_driver name)
  nanobind_add_module(${name} STABLE_ABI NOMINSIZE NB_DOMAIN driver module.cc
                      "${FFI_DIR}/binding/python.cc" "${CMAKE_BINARY_DIR}/headers.cc" ${ARGN})
  target_link_libraries(${name} PRIVATE launches "${CUDA_RUNTIME}" rt)
  target_link_options(${name} PRIVATE "LINKER:--exclude-libs,ALL")
  set_target_properties(${name} PROPERTIES SUFFIX "")
endfunction()

add_driver(options_driver options/driver.cc options/options.cc)

# FLASHINFER_DATA is the data folder of its wheel, to which flashinfer/patches.py has added its headers.
if(FLASHINFER_DATA)
  find_in_package(CMAKE_CUDA_COMPILER nvidia cu13/bin/nvcc)
  cmake_path(GET CUDA_RUNTIME PARENT_PATH CUDA_LIBRARY_DIR)
  set(CMAKE_CUDA_FLAGS_INIT "-L${CUDA_LIBRARY_DIR}")
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  set(CMAKE_CUDA_RUNTIME_LIBRARY None)
  enable_language(CUDA)

  set(THEIR_SOURCES flashinfer/mnnvl.cu flashinfer/norms.cu flashinfer/trtllm.cu)
  add_driver(flashinfer_driver flashinfer/arena.cu flashinfer/driver.cu flashinfer/ours.cc
             ${THEIR_SOURCES})
  target_include_directories(flashinfer_driver SYSTEM PRIVATE "${FLASHINFER_DATA}/include"
                             "${FLASHINFER_DATA}/spdlog/include")
  target_compile_options(flashinfer_driver PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_${FLASHINFER_ARCHITECTURE},code=sm_${FLASHINFER_ARCHITECTURE}>")
  # The flags that FlashInfer builds these kernels with.
  set_source_files_properties(${THEIR_SOURCES} PROPERTIES COMPILE_OPTIONS
                              "-use_fast_math;--expt-relaxed-constexpr;-w")
  set_target_properties(flashinfer_driver PROPERTIES CUDA_STANDARD 17)
endif()
