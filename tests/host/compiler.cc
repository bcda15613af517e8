#include "compiler.h"

#include <fstream>
#include <iterator>
#include <stdexcept>

namespace car {

std::string SanitizingCompiler::finish(const std::string& source, int) {
  const std::string stem = folder_ / std::to_string(std::hash<std::string>()(source));
  if (!std::filesystem::exists(stem + ".so")) {
    std::ofstream(stem + ".cc") << source;
    const std::string command = COMMAND " '" + stem + ".cc' -o '" + stem + ".so'";
    if (std::system(command.c_str())) throw std::runtime_error(command + " failed");
  }
  std::ifstream library(stem + ".so");
  return {std::istreambuf_iterator<char>(library), {}};
}

}  // namespace car
