// A call's collective: which ranks add their parts, and by which exchange.
#pragma once

#include "binding/buffers.h"
#include "host/call_site.h"

namespace car::binding {

class Collective {
 public:
  Collective(AttributeReader& read, Roles& roles);

  void check() const;
  void bind(const Buffers& buffers, Call& call) const;

  const Plan& plan() const { return plan_; }
  Halves halves() const { return halves_; }

 private:
  Plan plan_;
  uint32_t second_island_;  // a bit for each of its ranks
  Halves halves_;
  uint32_t run_rows_;    // 0 is a rank's whole share
  int multiprocessors_;  // 0 is all that the group may take
  Role partition_;
};

}  // namespace car::binding
