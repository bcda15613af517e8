# What the CUDA module and the tests' host build of it have in common.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

set(FFI_DIR "${CMAKE_CURRENT_LIST_DIR}")
set(LAUNCH_SOURCES exchanges.cc group.cc kernels.cc launch.cc matmul.cc row_program.cc
                   row_source.cc shapes.cc)
list(TRANSFORM LAUNCH_SOURCES PREPEND "${FFI_DIR}/host/")
file(GLOB MODULE_SOURCES CONFIGURE_DEPENDS "${FFI_DIR}/binding/*.cc")
list(APPEND MODULE_SOURCES "${FFI_DIR}/host/call_site.cc" "${FFI_DIR}/host/registry.cc"
     "${FFI_DIR}/host/side_stream.cc")

# The kernels' headers go inside the module, so that they always suit its host code.
file(GLOB_RECURSE KERNEL_HEADERS CONFIGURE_DEPENDS RELATIVE "${FFI_DIR}"
     "${FFI_DIR}/device/*.cuh" "${FFI_DIR}/shared/*.h")
set(EMBEDDED "")
foreach(name IN LISTS KERNEL_HEADERS)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${FFI_DIR}/${name}")
  file(READ "${FFI_DIR}/${name}" text)
  string(APPEND EMBEDDED "{\"${name}\", R\"header(${text})header\"},\n")
endforeach()
configure_file("${FFI_DIR}/host/headers.cc.in" headers.cc @ONLY)
list(APPEND MODULE_SOURCES "${CMAKE_CURRENT_BINARY_DIR}/headers.cc")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})

# Sets `variable` to `relative` inside the first folder of a Python package that has it.
function(find_in_package variable package relative)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u, os; s = u.find_spec('${package}'); \
print(next((f for d in (s.submodule_search_locations if s else ()) \
if os.path.exists(f := os.path.join(d, '${relative}'))), ''))"
    OUTPUT_VARIABLE found
    OUTPUT_STRIP_TRAILING_WHITESPACE)
  if(NOT found)
    message(FATAL_ERROR "The Python package ${package} is missing, or has no ${relative}")
  endif()
  set(${variable} "${found}" PARENT_SCOPE)
endfunction()

find_in_package(XLA_INCLUDE_DIR jaxlib include)
execute_process(COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__version__)"
                OUTPUT_VARIABLE JAXLIB OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
set_source_files_properties("${FFI_DIR}/binding/module.cc"
                            PROPERTIES COMPILE_DEFINITIONS "CAR_JAXLIB=\"${JAXLIB}\"")
find_in_package(nanobind_DIR nanobind cmake)
find_package(nanobind CONFIG REQUIRED)
