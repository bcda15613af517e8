// A call's source: the message's size, and the operands that make one rank's part of the sum.
#pragma once

#include "binding/buffers.h"
#include "host/call.h"

namespace car::binding {

class Source {
 public:
  Source(AttributeReader& read, Roles& roles);

  void check() const;
  void bind(const Buffers& buffers, Call& call) const;

  int64_t columns() const { return columns_; }

 private:
  void bind_experts(const Buffers& buffers, Call& call) const;

  SourceKind kind_;
  int64_t elements_, columns_;
  Role x_, weights_, count_, indices_, shared_;
};

}  // namespace car::binding
