# The programs of tests/ffi/test_host.py, as a part of the emulator's build.
include_directories(../emulator "${FFI_DIR}")
include_directories(SYSTEM "${CUDA_INCLUDE_DIR}")
add_compile_options(-O1 -ffp-contract=off -fno-strict-aliasing)

foreach(dtype IN ITEMS Bfloat16 Float16)
  add_library(quantisers${dtype} MODULE quantisers.cc ../emulator/instructions.cc
                                        ../emulator/machine.cc)
  target_compile_definitions(quantisers${dtype} PRIVATE DTYPE=k${dtype})
endforeach()

add_executable(stress stress.cc row_trial.cc leaf_trial.cc compiler.cc torn_memory.cc
                      ../emulator/instructions.cc ../emulator/machine.cc ${LAUNCH_SOURCES})
set_target_properties(stress PROPERTIES ENABLE_EXPORTS ON)  # for its kernels
target_compile_definitions(stress PRIVATE CAR_THREAD_SANITIZER)
target_link_options(stress PRIVATE -fsanitize=thread)
# Only what a GPU would do is instrumented. A warp's lanes share one record of calls, which would
# be a jumble, so it is turned off.
set(NO_CALL_RECORD "$<$<CXX_COMPILER_ID:GNU>:--param=tsan-instrument-func-entry-exit=0>")
set_source_files_properties(torn_memory.cc
                            PROPERTIES COMPILE_OPTIONS "-fsanitize=thread;-g1;${NO_CALL_RECORD}")
set_source_files_properties(compiler.cc PROPERTIES COMPILE_DEFINITIONS
  "COMMAND=\"${CMAKE_CXX_COMPILER} -std=c++20 -Og -g1 -w -fPIC -shared -ffp-contract=off \
-fno-strict-aliasing -fsanitize=thread ${NO_CALL_RECORD} -DCAR_THREAD_SANITIZER \
-I'${CMAKE_SOURCE_DIR}' -I'${FFI_DIR}'\"")
