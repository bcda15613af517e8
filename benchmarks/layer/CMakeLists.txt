# Added by the top-level CMakeLists.txt when LAYER_DRIVER is set: the module once more, with a link
# in the one-shot kernels for a few rows. Their objects take the place of those in `kernels`.
nanobind_add_module(layer_driver STABLE_ABI NOMINSIZE ${MODULE_SOURCES}
                    "${FFI_DIR}/instances/decode.cu" "${FFI_DIR}/instances/pair.cu")
target_include_directories(layer_driver BEFORE PRIVATE .)
target_include_directories(layer_driver SYSTEM PRIVATE "${XLA_INCLUDE_DIR}")
target_link_libraries(layer_driver PRIVATE kernels)
target_link_options(layer_driver PRIVATE "LINKER:--exclude-libs,ALL")
target_compile_options(layer_driver PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:${ARCHITECTURES};--expt-relaxed-constexpr;${COMPRESSION}>")
set_target_properties(layer_driver PROPERTIES SUFFIX "")
