#include "binding/leaves.h"

#include <algorithm>
#include <sstream>

namespace car::binding {

Leaves::Leaves(AttributeReader& read, Roles& roles, const std::string& sizes) : options_(read) {
  rows_ = read.integer({.name = "rows", .otherwise = 0, .most = INT32_MAX});
  options_.spec.norm = rows_ != 0;
  std::istringstream stream(sizes);
  for (int64_t columns; stream >> columns;) {
    require_within("a leaf's size", columns, 1, kMaxColumns);
    const std::string index = std::to_string(leaves_.size());
    leaves_.push_back({columns, roles.operand("x" + index), roles.operand("weight" + index),
                       roles.result("out" + index)});
    require_within("the number of leaves", leaves_.size(), 1, kMaxLeaves);
  }
  require(stream.eof() && !leaves_.empty(), "leaves must be a list of sizes");
}

void Leaves::check(const Exchange& exchange) const {
  require(exchange.leaves, "this exchange has no kernels for leaves");
  require(exchange.squares == options_.spec.norm, "rows goes with the exchange squares");
  require(options_.spec.quant == Quant::kNone && !options_.spec.swizzled,
          "leaves are not quantised");
  for (const One& leaf : leaves_) {
    require(leaf.x && leaf.out, "a leaf's x or out is missing");
    require(options_.spec.norm || !leaf.weight, "a plain sum takes no weight");
  }
}

void Leaves::bind(const Buffers& buffers, Call& call) const {
  const Element dtype = buffers.element(leaves_[0].x);
  require(dtype <= Element::kFloat32, "x0 must be bfloat16, float16 or float32");
  call.spec.dtype = Dtype(dtype);
  call.leaf_rows = rows_;
  const bool floats = std::ranges::any_of(
      leaves_, [&](const One& leaf) { return buffers.element(leaf.weight) == Element::kFloat32; });
  if (options_.spec.norm) {
    call.spec.weight = floats && dtype != Element::kFloat32 ? Stored::kWider : Stored::kAsX;
  }
  const Element weight = floats ? Element::kFloat32 : dtype;
  auto data = [&](const Role& role, Element element, int64_t count) {
    require(!role || role.stacked || call.ranks == 1, "every operand of leaves must be stacked");
    return buffers.tensor(role, element, count).data;
  };
  call.leaves.reserve(leaves_.size());
  for (const One& leaf : leaves_) {
    const int64_t elements = std::max<int64_t>(rows_, 1) * leaf.columns;
    call.leaves.push_back({data(leaf.x, dtype, elements), data(leaf.weight, weight, leaf.columns),
                           data(leaf.out, dtype, elements), uint32_t(leaf.columns)});
  }
}

}  // namespace car::binding
