// A driver's races, as a Python module. See drivers.py.
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "binding/python.h"
#include "host/kernels.h"
#include "race.h"

namespace nb = nanobind;

NB_MODULE(driver, m) {
  // It is never destroyed at exit, where that could wait for a kernel that never ends.
  static auto& race = *new std::unique_ptr<Race>;
  const nb::call_guard<nb::gil_scoped_release> may_block;
  using Words = std::vector<std::string>;
  auto with_request = [&](const char* name, auto use) {
    auto function = [use](std::string exchange, std::string pattern, int world, int rows,
                          int columns, Words words, bool sweep) {
      return use(Request{exchange, pattern, world, rows, columns, words, sweep});
    };
    m.def(name, function, may_block);
  };
  m.def("headers", car::kernel_headers);
  m.def("use_compiler", car::binding::use_compiler);
  m.def("card", [] {
    cudaDeviceProp device;
    check(cudaGetDeviceProperties(&device, 0));
    return std::string(device.name);
  });
  with_request("foresee", [](const Request& request) { foresee(request); });
  with_request("enter", [](const Request& request) {
    race.reset();
    race = make_race(request);
    return race->contenders();
  });
  m.def("start", [](size_t contender) { race->start(contender); }, may_block);
  m.def("sample", [](size_t contender) { return race->sample(contender); }, may_block);
}
