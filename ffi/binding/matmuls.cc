#include "binding/matmuls.h"

#include "shared/matmul_params.h"

namespace car::binding {
namespace {

void add_weight(Matmul& matmul, Tensor values, Tensor out, int64_t columns, int ranks) {
  require_within("a matmul's columns", columns, 1, kMaxMatmulSize);
  require(matmul.depth % kMatmulDepthUnit == 0 && columns % kMatmulColumnUnit == 0,
          "a matmul's depth must be a multiple of 64, and its columns of 8");
  require(out.rank_stride || !values.rank_stride,
          "a matmul that differs between ranks cannot be single");
  if (out.rank_stride) matmul.copies = ranks;
  matmul.weights.push_back({values, out, int(columns)});
}

}  // namespace

Matmuls::Matmuls(AttributeReader& read, Roles& roles) {
  w_transposed_ = read.integer({.name = "w_transposed", .otherwise = 0, .most = 1});
  next_transposed_ = read.integer({.name = "next_transposed", .otherwise = 0, .most = 1});
  a_ = roles.operand("a");
  w_ = roles.operand("w");
  prefetch_ = roles.operand("prefetch");
  for (int i = 0; i < kMaxMatmulWeights; ++i) {
    const Next next{roles.operand("next_weight" + std::to_string(i)),
                    roles.result("product" + std::to_string(i))};
    require(bool(next.weight) == bool(next.out), "each next_weight goes with its result");
    if (next.weight) next_.push_back(next);
  }
}

void Matmuls::check(const Role& x, const Exchange& exchange) const {
  require(bool(a_) == x.is_result && bool(w_) == x.is_result, "a and w go with the result x");
  require(a_ || next_.empty(), "next_weight goes with a and w");
  require(!a_ || x.stacked || !a_.stacked, "a matmul that differs between ranks cannot be single");
  require(!a_ || !exchange.sharded, "this exchange takes no matmuls");
}

void Matmuls::bind(const Buffers& buffers, Call& call) const {
  const Params& p = call.params;
  call.next_weight = buffers.bytes(prefetch_);
  if (!a_) return;
  const bool norms = p.out_norm.data && !call.spec.wide_norm;
  require(call.element_bytes() == 2 && call.spec.source == SourceKind::kPlain && norms,
          "matmuls go with a plain source and a norm, in bfloat16 or float16");
  const int64_t h = call.columns, rows = call.elements / h, depth = buffers.count(a_) / rows;
  require_within("a matmul's rows", rows, 1, kMaxMatmulRows);
  require_within("a matmul's depth", depth, 1, kMaxMatmulSize);
  const Element dtype = element_of(call.spec.dtype);
  auto tensor = [&](const Role& role, int64_t count) {
    return buffers.tensor(role, dtype, count, kWordBytes);
  };
  require((uintptr_t(p.x.data) | uintptr_t(p.out_norm.data)) % kWordBytes == 0,
          "the results x and norm are not aligned");
  call.first = {tensor(a_, rows * depth), int(rows), int(depth)};
  call.first.transposed = w_transposed_;
  add_weight(call.first, tensor(w_, depth * h), p.x, h, call.ranks);
  call.next = {p.out_norm, int(rows), int(h)};
  call.next.transposed = next_transposed_;
  for (const Next& next : next_) {
    const int64_t columns = ceil_div(buffers.count(next.weight), h);
    add_weight(call.next, tensor(next.weight, h * columns), tensor(next.out, rows * columns),
               columns, call.ranks);
  }
}

}  // namespace car::binding
