// Makes a driver's `main` a function of a Python module. See hosted.py.
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "binding/python.h"
#include "host/kernels.h"

int run_driver(const std::vector<std::string>& arguments);

NB_MODULE(driver, m) {
  m.def("headers", car::kernel_headers);
  m.def("use_compiler", car::binding::use_compiler);
  m.def("run", run_driver, nanobind::call_guard<nanobind::gil_scoped_release>());
}
