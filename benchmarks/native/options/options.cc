#include "options.h"

#include <set>
#include <sstream>
#include <stdexcept>

using car::Dtype;
using car::Quant;
using car::Tensor;

Variant variant_of(const Request& c, const std::string& names, const Arrays& arrays) {
  std::set<std::string> unread;
  std::istringstream stream(names);
  for (std::string name; std::getline(stream, name, '+');) unread.insert(name);
  auto has = [&](const char* name) { return unread.erase(name) != 0; };
  has("plain");

  const size_t elements = size_t(c.rows) * c.columns;
  const std::string exchange = has("multicast") ? "multicast_" + c.exchange : c.exchange;
  Variant variant{{.spec = {.dtype = has("float16") ? Dtype::kFloat16 : Dtype::kBfloat16,
                            .world = c.world,
                            .norm = true},
                   .exchange = &car::exchange_named(exchange, false),
                   .elements = int64_t(elements),
                   .columns = c.columns,
                   .ranks = c.world}};

  size_t drawn = 0;
  auto operand = [&](size_t count, bool is_float) {
    const size_t size = is_float ? 4 : 2;
    char* data =
        arrays.random[int(is_float ? Dtype::kFloat32 : variant.call.spec.dtype)] + drawn * size;
    drawn += count * c.world;
    return Tensor{data, count * size};
  };
  auto result = [&](size_t bytes) {
    char* data = arrays.results[variant.results.size()];
    variant.results.push_back({data, bytes * c.world});
    return Tensor{data, bytes};
  };

  car::Params& p = variant.call.params;
  car::Spec& s = variant.call.spec;
  p.eps = 1e-6f;
  p.weight_offset = has("weight_offset");
  s.round_before_weight = has("round_before_weight");
  s.swizzled = has("swizzled");
  s.wide_norm = has("wide_norm");
  const bool float_weight = has("float32_weight"), float_residual = has("float32_residual");
  if (float_weight) s.weight = s.bias = s.pre_weight = s.norm_bias = car::Stored::kWider;
  if (float_residual) s.residual = s.out_residual = car::Stored::kWider;
  p.x = operand(elements, false);
  if (!has("no_residual")) {
    p.residual = operand(elements, float_residual);
    p.out_residual = result(elements * (float_residual ? 4 : 2));
  }
  p.weight = operand(c.columns, float_weight);
  if (has("bias")) p.bias = operand(c.columns, float_weight);
  if (has("sandwich")) p.pre_weight = operand(c.columns, float_weight);
  s.subtract_mean = has("layer_norm");
  if (s.subtract_mean) p.norm_bias = operand(c.columns, float_weight);
  if (has("eps_operand")) p.eps_operand = {arrays.scalars + 4};

  auto quantise = [&](Quant quant, uint32_t block, size_t scale_bytes) {
    s.quant = quant;
    s.quant_block = block;
    if (quant == Quant::kFp8 || quant == Quant::kNvFp4) p.scale = {arrays.scalars};
    p.out_quant = result(s.fp4() ? elements / 2 : elements);
    const size_t rows = car::round_up(c.rows, s.swizzled ? 128 : 1);
    const size_t blocks = car::round_up(car::ceil_div(c.columns, block), s.swizzled ? 4 : 1);
    if (scale_bytes) p.out_scales = result(rows * blocks * scale_bytes);
  };
  if (has("fp8")) {
    quantise(Quant::kFp8, c.columns, 0);
  } else if (has("dynamic_fp8")) {
    quantise(Quant::kDynamicFp8, c.columns, 4);
  } else if (has("dynamic_fp8_128")) {
    quantise(Quant::kDynamicFp8, std::min(128, c.columns), 4);
  } else if (has("powers_of_two")) {
    quantise(Quant::kDynamicFp8, std::min(128, c.columns), 4);
    s.power_of_two = true;
  } else if (has("dynamic_int8")) {
    quantise(Quant::kDynamicInt8, c.columns, 4);
  } else if (has("mxfp4")) {
    quantise(Quant::kMxFp4, 32, 1);
  } else if (has("mxfp8")) {
    quantise(Quant::kMxFp8, 32, 1);
  } else if (has("nvfp4")) {
    quantise(Quant::kNvFp4, 16, 1);
  } else {
    p.out_norm = result(elements * (s.wide_norm ? 4 : 2));
  }
  if (!unread.empty()) throw std::invalid_argument("there is no option " + *unread.begin());
  return variant;
}
