// Which buffer is which. The attributes `operands` and `results` list their roles in order, and
// `stacked` lists the operands that hold a copy for each rank of a launch. So does every result,
// unless `single` lists it: all ranks then write the same bytes to one copy.
#pragma once

#include <vector>

#include "binding/attributes.h"

namespace car::binding {

struct Role {
  std::string name;
  bool is_result;
  int index = -1;  // among the operands and then the results
  bool stacked = false;

  // Whether the call has it.
  explicit operator bool() const { return index >= 0; }
  std::string in_words() const {
    return std::string(is_result ? "the result " : "the operand ") + name;
  }
};

class Roles {
 public:
  explicit Roles(AttributeReader& read);

  // A record claims each role that it knows.
  Role operand(const std::string& name) { return claim({name, false}); }
  Role result(const std::string& name) { return claim({name, true}); }
  void require_all_claimed() const;

  size_t operands() const { return operands_; }
  size_t buffers() const { return listed_.size(); }

 private:
  struct Listed {
    std::string name;
    bool is_result, stacked, claimed = false;
  };

  Role claim(Role role);

  std::vector<Listed> listed_;
  size_t operands_ = 0;
};

}  // namespace car::binding
