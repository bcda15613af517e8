# Added by the top-level CMakeLists.txt when CLIFFS_DRIVER is set.
add_executable(cliffs_driver driver.cc options.cc)
target_link_libraries(cliffs_driver PRIVATE kernels)
