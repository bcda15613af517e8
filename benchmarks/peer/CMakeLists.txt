# Added by the top-level CMakeLists.txt when FLASHINFER_DATA names the data folder of its wheel.
add_executable(peer_driver driver.cu flashinfer.cu ours.cc)
target_include_directories(peer_driver SYSTEM PRIVATE "${FLASHINFER_DATA}/include"
                           "${FLASHINFER_DATA}/spdlog/include")
target_link_libraries(peer_driver PRIVATE kernels)
target_compile_options(peer_driver PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${ARCHITECTURES}>")
# The flags that FlashInfer builds these kernels with.
set_source_files_properties(flashinfer.cu PROPERTIES COMPILE_OPTIONS
                            "-use_fast_math;--expt-relaxed-constexpr;-w")
set_target_properties(peer_driver PROPERTIES CUDA_STANDARD 17)
