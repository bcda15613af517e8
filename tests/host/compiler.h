// Compiles kernels for the host, under ThreadSanitizer.
#pragma once

#include <filesystem>

#include "host/kernels.h"

namespace car {

// It keeps its libraries in `folder`, which must not outlive a change to the headers.
class SanitizingCompiler : public Compiler {
 public:
  explicit SanitizingCompiler(std::filesystem::path folder) : folder_(std::move(folder)) {}

  void start(const std::string&, int) override {}
  std::string finish(const std::string& source, int) override;

 private:
  const std::filesystem::path folder_;
};

}  // namespace car
