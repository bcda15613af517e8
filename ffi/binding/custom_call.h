// A custom call is a source, a collective and an epilogue. Each of these records reads its own
// attributes and roles, checks that they suit each other, and binds its buffers at every launch.
// Python has checked all this already, but a call may come from a stored program or be built by
// hand.
#pragma once

#include "binding/collective.h"
#include "binding/epilogue.h"
#include "binding/leaves.h"
#include "binding/matmuls.h"
#include "binding/migration.h"
#include "binding/program.h"
#include "binding/source.h"
#include "binding/windows.h"

namespace car::binding {

class CustomCall {
 public:
  static constexpr size_t kMaxBuffers = 3 * kMaxLeaves + 1;

  explicit CustomCall(Attributes attributes)
      : CustomCall(AttributeReader(migrated(std::move(attributes)))) {}

  // `buffers` are the operands, then the results. The group's part of `peers` is left unset.
  Call bind(std::span<Buffer> buffers, size_t operands) const;

  const Plan& plan() const { return collective_.plan(); }
  const std::string& description() const { return description_; }

 private:
  explicit CustomCall(AttributeReader&& read) : CustomCall(read, Roles(read)) {}
  CustomCall(AttributeReader& read, Roles&& roles);

  int shares() const { return collective_.halves() == Halves::kGather ? plan().world : 1; }

  Collective collective_;
  Windows windows_;
  std::optional<Leaves> leaves_;  // or else the next four
  std::optional<Source> source_;
  std::optional<Epilogue> epilogue_;
  std::optional<Matmuls> matmuls_;
  std::optional<Program> row_program_;  // in the place of those two
  std::string description_;
  size_t operands_, buffers_;
  uint64_t identity_;
};

}  // namespace car::binding
