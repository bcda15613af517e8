#include "attributes.h"

#include <algorithm>
#include <iterator>
#include <sstream>
#include <stdexcept>

namespace car {
namespace {

constexpr const char* kRoleNames[] = {
    "x",          "expert_weights", "expert_count", "expert_indices", "shared",    "bias",
    "pre_weight", "residual",       "weight",       "scale",          "partition", "sum",
    "norm",       "residual",       "quant",        "scales",         "scratch"};
constexpr int64_t kMaxColumns = 1 << 28;
constexpr int64_t kMaxElements = int64_t{1} << 46;

void require(bool condition, const char* rule) {
  if (!condition) throw std::invalid_argument(rule);
}

template <class Choice>
Choice one_of(const std::string& value, const char* name,
              std::initializer_list<const char*> names) {
  auto found = std::ranges::find(names, value);
  if (found == names.end())
    throw std::invalid_argument(name + (" is '" + value + "', which is unknown"));
  return Choice(found - names.begin());
}

int64_t within(const AttributeReader& read, const char* name, int64_t least, int64_t most) {
  const int64_t value = read.integer(name);
  if (value >= least && value <= most) return value;
  throw std::invalid_argument(name + (" is " + std::to_string(value)) + "; use " +
                              std::to_string(least) + " to " + std::to_string(most));
}

std::vector<std::string> words_of(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

// FNV-1a, which unlike std::hash is the same in every build.
uint64_t hash_of(const std::string& text) {
  uint64_t hash = 0xCBF29CE484222325;
  for (unsigned char c : text) hash = (hash ^ c) * 0x100000001B3;
  return hash;
}

int bits_of(Element element) {
  using enum Element;
  if (element == kE2m1) return 4;
  if (element == kE4m3 || element == kE8m0) return 8;
  return element == kBfloat16 || element == kFloat16 ? 16 : 32;
}

}  // namespace

Attributes::Attributes(const AttributeReader& read) {
  if (const int64_t version = read.integer("version"); version != kAttributeVersion) {
    throw std::invalid_argument("this program uses version " + std::to_string(version) +
                                " of the custom call, and this library reads version " +
                                std::to_string(kAttributeVersion) + "; upgrade jax_custom_ar");
  }
  Params& p = call_.params;
  description = read.text("call");
  group = read.text("group");
  sharded_ = within(read, "shard_residual", 0, 1);
  exchange = exchange_named(read.text("exchange"), sharded_);
  const bool local = exchange.kind == ExchangeKind::kNone;
  world = within(read, "world", local ? 1 : 2, local ? 1 : kMaxWorld);
  ranks = call_.ranks = within(read, "ranks", 1, world);
  require(ranks == 1 || uint32_t(ranks) == world, "ranks must be 1 or world");
  call_.exchange = exchange.kind;
  call_.elements = within(read, "elements", 1, kMaxElements);
  call_.columns = within(read, "columns", 0, kMaxColumns);
  p.source =
      one_of<SourceKind>(read.text("source"), "source", {"plain", "expert_sum", "expert_gather"});
  p.quant =
      one_of<Quant>(read.text("quant"), "quant", {"none", "fp8", "dynamic_fp8", "mxfp8", "nvfp4"});
  p.quant_block = within(read, "quant_block", p.quant != Quant::kNone, call_.columns);
  p.swizzled = within(read, "swizzled", 0, p.quant == Quant::kMxFp8 || p.quant == Quant::kNvFp4);
  p.round_before_weight = within(read, "round_before_weight", 0, 1);
  p.eps = read.real("eps");
  p.weight_offset = read.real("weight_offset");
  p.peers.world = world;
  const uint32_t island = within(read, "second_island", 0, exchange.islands ? (1 << world) - 1 : 0);
  require(!exchange.islands || (world >= 4 && 2u * std::popcount(island) == world),
          "second_island must hold half of at least four ranks");
  set_islands(p.peers, island);
  read_roles(read);
  p.norm = !has(kSum);
  check_roles();

  std::ostringstream options;
  options << description << read.text("operands") << read.text("results") << island << std::hexfloat
          << p.eps << p.weight_offset << p.round_before_weight << int(p.quant) << p.quant_block
          << p.swizzled;
  call_.identity = hash_of(options.str());
}

void Attributes::read_roles(const AttributeReader& read) {
  const std::vector<std::string> stacked = words_of(read.text("stacked"));
  for (bool results : {false, true}) {
    const auto first = kRoleNames + (results ? kSum : 0),
               last = kRoleNames + (results ? kRoles : kSum);
    for (const std::string& name : words_of(read.text(results ? "results" : "operands"))) {
      const auto found = std::find(first, last, name);
      if (found == last || slots_[found - kRoleNames].index >= 0) {
        throw std::invalid_argument("'" + name + "' is unknown, or is listed twice");
      }
      slots_[found - kRoleNames] = {int(buffers_++),
                                    results || std::ranges::count(stacked, name) > 0};
    }
    if (!results) operands_ = buffers_;
  }
}

void Attributes::check_roles() const {
  const Params& p = call_.params;
  const bool gathers = p.source == SourceKind::kExpertGather,
             plain = p.source == SourceKind::kPlain;
  require(has(kX), "x is missing");
  require(has(kExpertIndices) == gathers, "expert_indices goes with the source expert_gather");
  require(gathers || has(kExpertWeights) == !plain, "expert_weights does not suit the source");
  require(!has(kExpertCount) || !(plain || gathers), "expert_count goes with expert_sum");
  require(!has(kShared) || !plain, "shared goes with an expert source");
  require(call_.columns ? call_.elements % call_.columns == 0 : plain && !p.norm,
          "columns must divide elements, and only a plain sum may leave it 0");
  require(has(kPartition) == (world > 1 && ranks == 1), "partition goes with a mesh's ranks");
  if (!p.norm) {
    for (Role role :
         {kBias, kPreWeight, kResidual, kWeight, kScale, kNorm, kResidualOut, kQuant, kScales}) {
      require(!has(role), "a plain sum takes no operand or result of the norm");
    }
    require(p.quant == Quant::kNone && !sharded_, "a plain sum is neither quantised nor sharded");
    return;
  }
  const bool given_scale = p.quant == Quant::kFp8 || p.quant == Quant::kNvFp4;
  require(has(kScale) == given_scale, "scale goes with fp8 and nvfp4");
  require(has(kQuant) == (p.quant != Quant::kNone), "the result quant goes with a quantiser");
  require(has(kScales) == (has(kQuant) && p.quant != Quant::kFp8), "scales does not suit quant");
  require(has(kResidualOut) || !(has(kResidual) || sharded_), "the result residual is missing");
  require(has(kScratch) || call_.columns <= kSharedRowColumns, "rows this wide need scratch");
  const uint32_t block = p.quant == Quant::kNvFp4 ? 16 : p.quant == Quant::kMxFp8 ? 32 : 0;
  require(!block || (p.quant_block == block && call_.columns % block == 0),
          "quant_block must be the format's, and divide columns");
}

// Turns buffers into Tensors, once their dtypes and sizes are what the kernel will assume.
class Attributes::Binder {
 public:
  Binder(const Attributes& attributes, std::span<const Buffer> buffers)
      : attributes_(attributes), buffers_(buffers) {}

  Element element(Role role, Element otherwise) const {
    return attributes_.has(role) ? buffer(role).element : otherwise;
  }

  // For each rank.
  int64_t count(Role role) const { return buffer(role).count / copies(role); }

  Tensor tensor(Role role, Element wanted, int64_t count, int alignment = 0) const {
    if (!attributes_.has(role)) return {};
    const Buffer& b = buffer(role);
    if (b.element != wanted) fail(role, "has the wrong dtype");
    if (b.count != count * copies(role)) {
      fail(role, "has " + std::to_string(b.count) + " elements, but the call needs " +
                     std::to_string(count * copies(role)));
    }
    alignment = std::max({alignment, bits_of(wanted) / 8, 1});
    if (reinterpret_cast<uintptr_t>(b.data) % alignment) fail(role, "is not aligned");
    return {b.data, copies(role) > 1 ? uint64_t(count) * bits_of(wanted) / 8 : 0};
  }

  // An operand of x's dtype, or of float32.
  Tensor floats(Role role, int64_t count, bool& is_float) const {
    is_float = element(role, Element::kOther) == Element::kFloat32;
    return tensor(role, is_float ? Element::kFloat32 : buffer(kX).element, count);
  }

  void bind_source(Params& p, int64_t elements, int64_t columns) const {
    const Element dtype = buffer(kX).element;
    if (p.source == SourceKind::kPlain) {
      p.x = tensor(kX, dtype, elements);
      return;
    }
    Experts& e = p.experts;
    const int64_t rows = elements / columns;
    const bool gathers = p.source == SourceKind::kExpertGather;
    const int64_t each = gathers ? columns : elements, outputs = count(kX) / each;
    const int64_t k = gathers ? count(kExpertIndices) / rows : outputs;
    require(count(kX) / columns <= INT32_MAX && k <= INT32_MAX / 2, "there are too many experts");
    e.rows = count(kX) / columns;
    e.k = k;
    p.x = tensor(kX, dtype, outputs * each);
    const int64_t weights = gathers ? k * rows : std::max(k * rows, count(kExpertWeights));
    e.weights = floats(kExpertWeights, weights, e.float_weights);
    e.indices = tensor(kExpertIndices, Element::kInt32, k * rows);
    e.count = tensor(kExpertCount, Element::kInt32, 1);
    e.shared = tensor(kShared, dtype, elements);
  }

  void bind_epilogue(Call& call) const {
    using enum Element;
    Params& p = call.params;
    const Element dtype = buffer(kX).element;
    const int64_t columns = call.columns, rows = call.elements / columns;
    const int64_t kept =
        (attributes_.sharded_ ? ceil_div(rows, attributes_.world) : rows) * columns;
    p.bias = floats(kBias, columns, p.float_bias);
    p.pre_weight = floats(kPreWeight, columns, p.float_pre_weight);
    p.weight = floats(kWeight, columns, p.float_weight);
    p.residual = floats(kResidual, kept, p.float_residual);
    p.scale = tensor(kScale, kFloat32, 1);
    p.out_residual = tensor(kResidualOut, element(kResidual, dtype), kept);
    p.out_norm = tensor(kNorm, dtype, call.elements);
    p.out_quant = tensor(kQuant, p.quant == Quant::kNvFp4 ? kE2m1 : kE4m3, call.elements);
    if (attributes_.has(kScales)) {
      const int64_t blocks = ceil_div(columns, p.quant_block);
      const int64_t count = p.swizzled ? round_up(rows, 128) * round_up(blocks, 4) : rows * blocks;
      const Element scale = p.quant == Quant::kNvFp4   ? kE4m3
                            : p.quant == Quant::kMxFp8 ? kE8m0
                                                       : kFloat32;
      p.out_scales = tensor(kScales, scale, count, p.swizzled ? kWordBytes : 0);
    }
    if (attributes_.has(kScratch)) {
      const int64_t row = round_up(columns, 8);
      call.scratch_rows = std::clamp<int64_t>(count(kScratch) / row, 1, kMaxBlocks);
      p.scratch = tensor(kScratch, kFloat32, call.scratch_rows * row, kWordBytes);
    }
  }

 private:
  const Buffer& buffer(Role role) const { return buffers_[attributes_.slots_[role].index]; }
  int copies(Role role) const { return attributes_.slots_[role].stacked ? attributes_.ranks : 1; }

  [[noreturn]] static void fail(Role role, const std::string& problem) {
    throw std::invalid_argument(std::string(role < kSum ? "the operand " : "the result ") +
                                kRoleNames[role] + " " + problem);
  }

  const Attributes& attributes_;
  std::span<const Buffer> buffers_;
};

Call Attributes::bind(std::span<const Buffer> buffers, size_t operands) const {
  require(operands == operands_ && buffers.size() == buffers_,
          "the call's buffers are not those that its attributes list");
  const Binder binder(*this, buffers);
  const Element dtype = binder.element(kX, Element::kOther);
  require(dtype <= Element::kFloat32, "x must be bfloat16, float16 or float32");
  Call call = call_;
  call.dtype = Dtype(dtype);
  Params& p = call.params;
  binder.bind_source(p, call.elements, call.columns);
  if (p.norm) {
    binder.bind_epilogue(call);
  } else {
    p.out_residual = binder.tensor(kSum, dtype, call.elements);
  }
  p.peers.partition =
      reinterpret_cast<const uint32_t*>(binder.tensor(kPartition, Element::kUint32, 1).data);
  return call;
}

}  // namespace car
