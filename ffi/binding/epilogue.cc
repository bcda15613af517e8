#include "binding/epilogue.h"

#include <algorithm>

#include "shared/workspace_layout.h"

namespace car::binding {
namespace {

constexpr const char* kQuantNames[] = {"none",  "fp8",   "dynamic_fp8", "mxfp8",
                                       "nvfp4", "mxfp4", "dynamic_int8"};
constexpr const char* kTileNames[] = {"none", "swizzled_8x4", "column_major", "packed"};

// The columns that share a scale, or 0 if the format leaves that open.
int fixed_block(Quant quant) {
  return quant == Quant::kNvFp4 ? 16 : quant == Quant::kMxFp8 || quant == Quant::kMxFp4 ? 32 : 0;
}

int64_t usual_block(Quant quant, int64_t columns) {
  return quant == Quant::kNone ? 0 : fixed_block(quant) ? fixed_block(quant) : columns;
}

}  // namespace

Options::Options(AttributeReader& read) {
  eps = read.real({.name = "eps", .otherwise = 1e-6f});
  weight_offset = read.real({.name = "weight_offset", .otherwise = 0});
  spec.round_before_weight = read.flag("round_before_weight");
  spec.swizzled = read.flag("swizzled");
  spec.quant = Quant(read.choice({.name = "quant", .names = kQuantNames}));
}

void Options::bind(Call& call) const {
  call.spec = spec;
  call.params.eps = eps;
  call.params.weight_offset = weight_offset;
  call.params.min_scale = min_scale;
  call.params.max_abs = max_abs;
}

Epilogue::Epilogue(AttributeReader& read, Roles& roles, int64_t columns)
    : columns_(columns), options_(read) {
  Spec& s = options_.spec;
  s.quant_block = read.integer(
      {.name = "quant_block", .otherwise = usual_block(s.quant, columns), .most = kMaxColumns});
  s.wide_norm = read.flag("wide_norm");
  options_.min_scale = read.real({.name = "min_scale", .otherwise = 0});
  options_.max_abs = read.real({.name = "max_abs", .otherwise = FLT_MAX});
  s.has_min_scale = options_.min_scale != 0;
  s.has_max_abs = options_.max_abs != FLT_MAX;
  s.power_of_two = read.flag("power_of_two");
  s.tiles = Tiles(read.choice({.name = "tiles", .names = kTileNames}));
  s.pre_norm = read.flag("pre_norm");
  s.subtract_mean = read.flag("subtract_mean");
  s.norm_before_rounding = read.flag("norm_before_rounding");
  bias_ = roles.operand("bias");
  pre_weight_ = roles.operand("pre_weight");
  residual_ = roles.operand("residual");
  weight_ = roles.operand("weight");
  norm_bias_ = roles.operand("norm_bias");
  eps_ = roles.operand("eps");
  scale_ = roles.operand("scale");
  out_sum_ = roles.result("sum");
  out_norm_ = roles.result("norm");
  out_residual_ = roles.result("residual");
  out_quant_ = roles.result("quant");
  out_scales_ = roles.result("scales");
  scratch_ = roles.result("scratch");
  input_ = roles.operand("norm_input");
  out_weight_ = roles.result("weight_total");
  out_bias_ = roles.result("bias_total");
  s.norm = !out_sum_;
}

bool Epilogue::has_rare_norm() const {
  return norm_bias_ || spec().pre_norm || spec().subtract_mean || spec().norm_before_rounding;
}

void Epilogue::check(const Exchange& exchange, Halves halves) const {
  const bool sharded = exchange.sharded && halves == Halves::kBoth;
  require(!exchange.squares, "the exchange squares goes with leaves");
  require(input_ || !(out_weight_ || out_bias_), "totals go with norm_input");
  if (input_) check_backward(exchange);
  if (spec().norm) {
    require(columns_ > 0, "a norm needs columns; only a plain sum may leave it 0");
    require(out_residual_ || !(residual_ || sharded), "the result residual is missing");
    require(scratch_ || columns_ <= kSharedRowColumns, "rows this wide need scratch");
  } else {
    for (const Role& role : {bias_, pre_weight_, residual_, weight_, eps_, scale_, out_norm_,
                             out_residual_, out_quant_, out_scales_}) {
      require(!role, "a plain sum takes no operand or result of the norm");
    }
    require(spec().quant == Quant::kNone && !sharded,
            "a plain sum is neither quantised nor sharded");
    require(!has_rare_norm(), "a plain sum takes no option of the norm");
    require(!spec().wide_norm, "wide_norm goes with a norm, and not with a plain sum");
  }
  check_quantiser();
}

void Epilogue::check_backward(const Exchange& exchange) const {
  for (const Role& role : {bias_, pre_weight_, out_sum_, out_norm_, out_quant_}) {
    require(!role, "a backward call has no bias, first norm, sum, norm or quantiser");
  }
  require(!has_rare_norm(), "a backward call is that of a plain RMSNorm");
  require(bool(out_residual_), "the result residual is missing");
  require(scratch_ || !(out_weight_ || out_bias_), "totals need scratch");
  require(exchange.gradients, "this exchange has no backward kernels");
}

void Epilogue::check_quantiser() const {
  const Quant quant = spec().quant;
  const bool quantises = quant != Quant::kNone;
  const uint32_t block = spec().quant_block, fixed = fixed_block(quant);
  require_within("quant_block", block, quantises, columns_);
  require_within("swizzled", spec().swizzled, 0, fixed != 0);
  require(bool(scale_) == (quant == Quant::kFp8 || quant == Quant::kNvFp4),
          "scale goes with fp8 and nvfp4");
  require(bool(out_quant_) == quantises, "the result quant goes with a quantiser");
  require(bool(out_scales_) == (quantises && quant != Quant::kFp8), "scales does not suit quant");
  require(!fixed || (block == fixed && columns_ % fixed == 0),
          "quant_block must be the format's, and divide columns");
  const Tiles tiles = spec().tiles;
  const bool suits = tiles == Tiles::kEightRows ? fixed && !spec().swizzled : spec().dynamic();
  require(tiles == Tiles::kNone || suits, "tiles does not suit quant");
  require(tiles != Tiles::kPacked || spec().power_of_two, "packed scales need power_of_two");
  require(spec().dynamic() || !(spec().has_min_scale || spec().has_max_abs || spec().power_of_two),
          "min_scale, max_abs and power_of_two go with a dynamic quantiser");
  require(options_.min_scale >= 0 && options_.min_scale <= 1 && options_.max_abs > 0,
          "min_scale must be 0 to 1, and max_abs positive");
}

void Epilogue::bind(const Buffers& buffers, Call& call) const {
  Params& p = call.params;
  Spec& s = call.spec;
  const Element dtype = element_of(call.spec.dtype);
  const int64_t given = call.elements / (s.halves == Halves::kScatter ? s.world : 1);
  if (!spec().norm) {
    p.out_residual = buffers.tensor(out_sum_, dtype, given);
    if (s.halves == Halves::kGather) p.out_norm = p.out_residual;  // which is what travels
    return;
  }
  const int64_t rows = call.elements / columns_;
  const int64_t kept = (call.exchange->sharded ? ceil_div(rows, s.world) : rows) * columns_;
  p.bias = buffers.floats(bias_, call.spec.dtype, columns_, s.bias);
  p.pre_weight = buffers.floats(pre_weight_, call.spec.dtype, columns_, s.pre_weight);
  p.weight = buffers.floats(weight_, call.spec.dtype, columns_, s.weight);
  p.norm_bias = buffers.floats(norm_bias_, call.spec.dtype, columns_, s.norm_bias);
  p.eps_operand = buffers.tensor(eps_, Element::kFloat32, 1);
  p.residual = buffers.floats(residual_, call.spec.dtype, kept, s.residual);
  if (input_) return bind_backward(buffers, call);
  s.out_residual = s.residual;
  p.out_residual =
      buffers.tensor(out_residual_, residual_ ? buffers.element(residual_) : dtype, kept);
  p.out_norm = buffers.tensor(out_norm_, spec().wide_norm ? Element::kFloat32 : dtype, given);
  bind_quantiser(buffers, call, given / columns_);
  if (scratch_) {
    const int64_t row = round_up(columns_, 8);
    call.scratch_rows = std::clamp<int64_t>(buffers.count(scratch_) / row, 1, kMaxBlocks);
    p.scratch = buffers.tensor(scratch_, Element::kFloat32, call.scratch_rows * row, kWordBytes);
  }
}

void Epilogue::bind_backward(const Buffers& buffers, Call& call) const {
  using enum Element;
  Params& p = call.params;
  p.norm_input = buffers.floats(input_, call.spec.dtype, call.elements, call.spec.out_residual);
  p.residual = buffers.tensor(residual_, buffers.element(input_), call.elements);
  p.out_residual = buffers.tensor(out_residual_, buffers.element(input_), call.elements);
  call.spec.weight_total = bool(out_weight_);
  for (const Role& total : {out_weight_, out_bias_}) {
    if (!total) continue;
    p.totals.results[call.spec.totals++] = buffers.tensor(total, kFloat32, columns_, kWordBytes);
  }
  if (const int64_t row = call.spec.totals * columns_) {
    call.scratch_rows = std::clamp<int64_t>(buffers.count(scratch_) / row, 1, INT32_MAX);
    p.scratch = buffers.tensor(scratch_, kFloat32, call.scratch_rows * row, kWordBytes);
  }
}

void Epilogue::bind_quantiser(const Buffers& buffers, Call& call, int64_t rows) const {
  using enum Element;
  Params& p = call.params;
  const Quant quant = spec().quant;
  const Tiles tiles = spec().tiles;
  p.scale = buffers.tensor(scale_, kFloat32, 1);
  const Element code = spec().fp4() ? kE2m1 : quant == Quant::kDynamicInt8 ? kInt8 : kE4m3;
  p.out_quant = buffers.tensor(out_quant_, code, rows * columns_);
  if (!out_scales_) return;
  Element scale = quant == Quant::kNvFp4 ? kE4m3 : spec().dynamic() ? kFloat32 : kE8m0;
  int64_t blocks = ceil_div(columns_, spec().quant_block);
  if (spec().swizzled || tiles == Tiles::kEightRows) {
    rows = round_up(rows, spec().swizzled ? 128 : 8);
    blocks = round_up(blocks, 4);
  } else if (tiles != Tiles::kNone) {
    rows = round_up(rows, 4);
  }
  if (tiles == Tiles::kPacked) {
    scale = kInt32;
    blocks = ceil_div(blocks, 4);
  }
  const int alignment = spec().swizzled ? kWordBytes : tiles != Tiles::kNone ? 4 : 0;
  p.out_scales = buffers.tensor(out_scales_, scale, rows * blocks, alignment);
}

}  // namespace car::binding
