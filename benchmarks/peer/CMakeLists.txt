# Added by the top-level CMakeLists.txt when FLASHINFER_DATA names the data folder of its wheel,
# to which patches.py has added its headers.
set(PEER_SOURCES mnnvl.cu norms.cu trtllm.cu)
add_executable(peer_driver arena.cu driver.cu ours.cc ${PEER_SOURCES})
target_include_directories(peer_driver SYSTEM PRIVATE "${FLASHINFER_DATA}/include"
                           "${FLASHINFER_DATA}/spdlog/include")
target_link_libraries(peer_driver PRIVATE kernels)
target_compile_options(peer_driver PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${ARCHITECTURES}>")
# The flags that FlashInfer builds these kernels with.
set_source_files_properties(${PEER_SOURCES} PROPERTIES COMPILE_OPTIONS
                            "-use_fast_math;--expt-relaxed-constexpr;-w")
set_target_properties(peer_driver PROPERTIES CUDA_STANDARD 17)
