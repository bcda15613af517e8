#include "binding/python.h"

#include <nanobind/stl/string.h>

#include <stdexcept>

#include "host/kernels.h"

namespace nb = nanobind;

namespace car::binding {
namespace {

// Python's lock guards these. They are never destroyed, since it may have ended by then.
nb::object& compiler_object = *new nb::object;
nb::object& program_check = *new nb::object;

template <class Error, class Action>
auto in_python(Action action) {
  // A thread that asks for the lock of a Python that is exiting never returns.
  if (!Py_IsInitialized()) throw Error("Python is exiting");
  nb::gil_scoped_acquire lock;
  try {
    return action();
  } catch (const nb::python_error& error) {
    throw Error(nb::str(error.value()).c_str());
  }
}

class PythonCompiler : public Compiler {
  void start(const std::string& source, int architecture) override {
    in_python<std::runtime_error>([&] { compiler_object.attr("start")(source, architecture); });
  }

  std::string finish(const std::string& source, int architecture) override {
    return in_python<std::runtime_error>([&] {
      const auto image = nb::cast<nb::bytes>(compiler_object.attr("finish")(source, architecture));
      return std::string(image.c_str(), image.size());
    });
  }
};

}  // namespace

void use_compiler(nb::object compiler) {
  compiler_object = compiler;
  static Compiler* const bridge = new PythonCompiler;
  kernels::set_compiler(bridge);
}

void use_program_check(nb::object check) { program_check = check; }

void check_program() {
  in_python<std::invalid_argument>([] {
    if (program_check) program_check();
  });
}

}  // namespace car::binding
