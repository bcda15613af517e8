#include "binding/source.h"

#include <algorithm>

namespace car::binding {
namespace {

constexpr const char* kSourceNames[] = {"plain", "expert_sum", "expert_gather"};
constexpr int64_t kMaxElements = int64_t{1} << 46;

}  // namespace

Source::Source(AttributeReader& read, Roles& roles) {
  kind_ = SourceKind(read.choice({.name = "source", .names = kSourceNames}));
  elements_ = read.integer({.name = "elements", .least = 1, .most = kMaxElements});
  columns_ = read.integer({.name = "columns", .otherwise = 0, .most = kMaxColumns});
  x_ = roles.operand("x");
  if (!x_) x_ = roles.result("x");  // where a matmul of the call's own leaves it
  weights_ = roles.operand("expert_weights");
  count_ = roles.operand("expert_count");
  indices_ = roles.operand("expert_indices");
  shared_ = roles.operand("shared");
  bias_ = roles.operand("expert_bias");
  ids_ = roles.operand("expert_ids");
}

void Source::check(int shares) const {
  const bool gathers = kind_ == SourceKind::kExpertGather, plain = kind_ == SourceKind::kPlain;
  require(bool(x_), "x is missing");
  require(bool(indices_) == gathers, "expert_indices goes with the source expert_gather");
  require(gathers || bool(weights_) == !plain, "expert_weights does not suit the source");
  require(!count_ || kind_ == SourceKind::kExpertSum, "expert_count goes with expert_sum");
  require(!shared_ || !plain, "shared goes with an expert source");
  require(!bias_ || !plain, "expert_bias goes with an expert source");
  require(bool(ids_) == (bias_ && gathers), "expert_ids goes with expert_gather's expert_bias");
  require(shares == 1 || plain, "an all-gather takes no expert source");
  require(columns_ ? elements_ % columns_ == 0 : plain,
          "columns must divide elements, and only a plain sum may leave it 0");
}

void Source::bind(const Buffers& buffers, Call& call, int shares) const {
  const Element dtype = buffers.element(x_);
  require(dtype <= Element::kFloat32, "x must be bfloat16, float16 or float32");
  call.spec.dtype = Dtype(dtype);
  call.elements = elements_;
  call.columns = columns_;
  call.spec.source = kind_;
  if (kind_ != SourceKind::kPlain) return bind_experts(buffers, call);
  call.params.x = buffers.tensor(x_, dtype, elements_ / shares);
}

void Source::bind_experts(const Buffers& buffers, Call& call) const {
  const Element dtype = element_of(call.spec.dtype);
  const bool gathers = kind_ == SourceKind::kExpertGather;
  const int64_t rows = elements_ / columns_, rows_of_x = buffers.count(x_) / columns_;
  const int64_t each = gathers ? columns_ : elements_, outputs = buffers.count(x_) / each;
  const int64_t k = gathers ? buffers.count(indices_) / rows : outputs;
  require(rows_of_x <= INT32_MAX && k <= INT32_MAX / 2, "there are too many experts");
  Experts& e = call.params.experts;
  e.rows = rows_of_x;
  call.spec.experts = k;
  call.params.x = buffers.tensor(x_, dtype, outputs * each);
  const int64_t weights = gathers ? k * rows : std::max(k * rows, buffers.count(weights_));
  e.weights = buffers.floats(weights_, call.spec.dtype, weights, call.spec.expert_weights);
  e.indices = buffers.tensor(indices_, Element::kInt32, k * rows);
  e.count = buffers.tensor(count_, Element::kInt32, 1);
  e.shared = buffers.tensor(shared_, dtype, elements_);
  const int64_t biases =
      gathers ? std::min<int64_t>(buffers.count(bias_) / columns_, INT32_MAX) : k;
  e.bias = buffers.tensor(bias_, dtype, biases * columns_);
  e.ids = buffers.tensor(ids_, Element::kInt32, k * rows);
  e.bias_rows = biases;
}

}  // namespace car::binding
