// The one way to get a kernel: describe it, and have its source compiled and loaded.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "host/row_program.h"
#include "host/runtime.h"

namespace car {

// An algorithm of device/exchange/: its file and its class.
struct Algorithm {
  std::string_view file, type;
};

struct Kernel {
  std::string_view skeleton;  // a file of device/kernels/, and the function in it
  Algorithm algorithm;        // empty if the skeleton takes none
  Spec spec;
  std::shared_ptr<const RowProgram> program;

  std::string name() const;
  // It is made of the constants above alone, and so has no text from a user's program.
  std::string source() const;
};

// What a kernel's source may include, by name.
const std::map<std::string, std::string>& kernel_headers();

// Turns sources into what `runtime::load` takes. An architecture is 10 * major + minor.
class Compiler {
 public:
  virtual ~Compiler() = default;
  // Returns at once, and works in the background.
  virtual void start(const std::string& source, int architecture) = 0;
  virtual std::string finish(const std::string& source, int architecture) = 0;
};

namespace kernels {

// It must outlive its last use.
void set_compiler(Compiler* compiler);

void start_compiling(const Kernel& kernel, int architecture);

// Into the current context, once. That can wait for whatever runs on the GPU, so it must not happen
// while a peer waits for this rank's next launch. Errors name `call`.
void load(const Kernel& kernel, const std::string& call);

// Throws std::logic_error unless it is loaded.
runtime::Function function(const Kernel& kernel);

}  // namespace kernels
}  // namespace car
