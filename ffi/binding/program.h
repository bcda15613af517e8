// A row program in the place of the named epilogue. Its operands are "in0", "in1" and so on, and
// its results "out0", "out1" and so on.
#pragma once

#include "binding/buffers.h"
#include "host/call.h"

namespace car::binding {

class Program {
 public:
  Program(AttributeReader& read, Roles& roles, std::string text, int64_t columns);

  void check(const Exchange& exchange, Halves halves) const;
  // After the source and the collective.
  void bind(const Buffers& buffers, Call& call) const;

 private:
  void bind_inputs(const Buffers& buffers, Call& call, int64_t rows) const;

  std::shared_ptr<const RowProgram> program_;
  std::vector<uint32_t> repeats_;
  std::vector<Role> inputs_, results_;
  Role scratch_;
  int64_t columns_;
};

}  // namespace car::binding
