// Several arrays in the place of a call's source and epilogue. Each is summed, or with the exchange
// "squares" normalised over all ranks' columns. Leaf i has the roles xi, weighti and outi.
#pragma once

#include "binding/epilogue.h"

namespace car::binding {

class Leaves {
 public:
  // `sizes` lists each leaf's columns, which are all the elements of a flat one.
  Leaves(AttributeReader& read, Roles& roles, const std::string& sizes);

  void check(const Exchange& exchange) const;
  const Options& options() const { return options_; }
  // After its options and the collective.
  void bind(const Buffers& buffers, Call& call) const;

 private:
  struct One {
    int64_t columns;
    Role x, weight, out;
  };

  int64_t rows_;  // 0 for flat leaves
  Options options_;
  std::vector<One> leaves_;
};

}  // namespace car::binding
