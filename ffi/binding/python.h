// What the handlers ask of Python: to compile kernels, and to check a program that is compiling.
#pragma once

#include <nanobind/nanobind.h>

namespace car::binding {

// `compiler` has the methods of `Compiler` in host/kernels.h.
void use_compiler(nanobind::object compiler);

void use_program_check(nanobind::object check);
// Throws std::invalid_argument with the message of what that raises.
void check_program();

}  // namespace car::binding
