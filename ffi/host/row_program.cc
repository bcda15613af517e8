#include "host/row_program.h"

#include <algorithm>
#include <charconv>
#include <iterator>
#include <sstream>
#include <stdexcept>

namespace car {
namespace {

using enum Form;

// Each that computes is a function of that name in device/stages/row_operations.cuh.
constexpr Operation kOperations[] = {
    // clang-format off
    {"sum", kSum, 0}, {"input", kInput, 0}, {"constant", kConstant, 0},
    {"result", kResult, 1}, {"gathered", kResult, 1}, {"total", kResult, 1},
    {"add", kNumbers, 2, true}, {"sub", kNumbers, 2, true}, {"mul", kNumbers, 2, true},
    {"max", kNumbers, 2}, {"min", kNumbers, 2},
    {"neg", kFloats, 1}, {"abs", kFloats, 1}, {"sign", kFloats, 1},
    {"floor", kFloats, 1}, {"ceil", kFloats, 1},
    {"round_to_even", kFloats, 1}, {"round_away", kFloats, 1},
    {"div", kFloats, 2, true}, {"pow", kFloats, 2, true},
    {"sqrt", kFloats, 1, true}, {"rsqrt", kFloats, 1, true},
    {"exp", kFloats, 1, true}, {"exp2", kFloats, 1, true}, {"expm1", kFloats, 1, true},
    {"log", kFloats, 1, true}, {"log1p", kFloats, 1, true},
    {"tanh", kFloats, 1, true}, {"logistic", kFloats, 1, true},
    {"erf", kFloats, 1, true}, {"erfc", kFloats, 1, true},
    {"bit_and", kBits, 2}, {"bit_or", kBits, 2}, {"bit_xor", kBits, 2},
    {"eq", kCompare, 2}, {"ne", kCompare, 2}, {"lt", kCompare, 2}, {"le", kCompare, 2},
    {"select", kSelect, 3}, {"convert", kConvert, 1, true},
    {"reduce_sum", kReduce, 1, true}, {"reduce_max", kReduce, 1}, {"reduce_min", kReduce, 1},
    // clang-format on
};

// In the order of Type.
constexpr std::string_view kTypeNames[] = {"bfloat16", "float16", "float32", "float8_e4m3fn",
                                           "int32",    "int8",    "bool"};
constexpr size_t kMaxTextBytes = 64 * RowProgram::kMaxInstructions;

void require(bool condition, const char* rule) {
  if (!condition) throw std::invalid_argument(rule);
}

uint32_t number_in(const std::string& word) {
  uint32_t number = 0;
  const char* end = word.data() + word.size();
  const auto [last, error] = std::from_chars(word.data(), end, number);
  require(error == std::errc() && last == end, "it has something else where a number belongs");
  return number;
}

bool has_number(Form form) {
  return form == kInput || form == kConstant || form == kReduce || form == kResult;
}

}  // namespace

RowProgram::RowProgram(std::string text, int64_t columns)
    : text_(std::move(text)), columns_(columns) {
  std::istringstream lines(text_);
  std::string line, where;
  try {
    require(text_.size() <= kMaxTextBytes, "it is too long");
    std::getline(lines, line, ';');
    require(number_in(line) == kVersion, "its version is unknown; upgrade jax_custom_ar");
    while (std::getline(lines, line, ';')) {
      where = " at instruction " + std::to_string(instructions_.size());
      const Instruction next = read(line);
      check(next);
      add(next);
    }
    where.clear();
    require(!results_.empty(), "it has no result");
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument("row_program is refused" + where + ": " + error.what());
  }
}

Instruction RowProgram::read(const std::string& line) const {
  std::istringstream stream(line);
  const std::vector<std::string> words{std::istream_iterator<std::string>(stream), {}};
  require(words.size() >= 2, "it needs an operation and a type");
  const Operation* operation = std::ranges::find(kOperations, words[0], &Operation::name);
  require(operation != std::end(kOperations), "its operation is unknown");
  const auto type = std::ranges::find(kTypeNames, words[1]);
  require(type != std::end(kTypeNames), "its type is unknown");
  require(int(words.size()) == 2 + operation->values + has_number(operation->form),
          "it has too many or too few arguments");
  Instruction next{operation, Type(type - kTypeNames)};
  for (int i = 0; i < operation->values; ++i) {
    const uint32_t value = number_in(words[2 + i]);
    require(value < instructions_.size() && !instructions_[value].is(kResult),
            "it reads a value that no earlier instruction gives");
    next.values[i] = value;
  }
  if (has_number(operation->form)) next.number = number_in(words.back());
  return next;
}

void RowProgram::check(const Instruction& next) const {
  require(next.is(kSum) == instructions_.empty(), "the sum comes first, and only there");
  auto read = [&](int i) -> const Instruction& { return instructions_[next.values[i]]; };
  auto all_are = [&](Type type, int first = 0) {
    for (int i = first; i < next.operation->values; ++i) {
      if (read(i).type != type) return false;
    }
    return true;
  };
  const Type type = next.type;
  const uint32_t number = next.number;
  bool suits = all_are(type);
  switch (next.operation->form) {
    case kSum:
      suits = type <= Type::kFloat32;
      break;
    case kInput:
      require(number <= 1, "an input has columns or has none");
      break;
    case kConstant:
      suits = type == Type::kBool ? number <= 1 : type != Type::kInt8 || number + 128 < 256;
      break;
    case kFloats:
      suits &= is_float(type);
      break;
    case kNumbers:
      suits &= type != Type::kBool;
      break;
    case kBits:
      suits &= !is_float(type);
      break;
    case kCompare:
      suits = type == Type::kBool && all_are(read(0).type);
      break;
    case kSelect:
      suits = read(0).type == Type::kBool && all_are(type, 1);
      break;
    case kConvert:
      suits = true;
      break;
    case kReduce:
      suits &= is_float(type);
      require(number == 0 || (is_power_of_two(number) && columns_ % number == 0 &&
                              number <= kSegmentBytes / bytes_of(sum_type())),
              "a group is a power of two of columns that divides the row, and at most 512 bytes");
      break;
    case kResult:
      suits &= is_float(type) || !next.is_gathered();
      require(!next.is_total() || (type == Type::kFloat32 && number == 1),
              "a total has a float32 for each column");
      require(number ? is_power_of_two(number) && columns_ % number == 0 : !read(0).wide,
              "a result has an element for each row, or each power of two of its columns");
      break;
  }
  require(suits, "its types do not suit its operation");
}

void RowProgram::add(Instruction next) {
  next.wide = next.is(kSum) || (next.is(kInput) && next.number);
  for (int i = 0; i < next.operation->values; ++i) {
    next.wide |= instructions_[next.values[i]].wide;
    next.pass = std::max(next.pass, instructions_[next.values[i]].pass);
  }
  if (next.is(kReduce)) {
    next.wide = !next.reduces_row();
    next.pass += next.reduces_row();
    widest_group_ = std::max<int>(widest_group_, next.number);
  }
  passes_ = std::max(passes_, next.pass + 1);
  if (next.is(kInput) || next.is(kResult)) {
    std::vector<Instruction>& buffers = next.is(kInput) ? inputs_ : results_;
    next.place = buffers.size();
    buffers.push_back(next);
  }
  instructions_.push_back(next);
  require(inputs_.size() <= kMaxProgramInputs, "it has too many inputs");
  require(results_.size() <= kMaxProgramResults, "it has too many results");
  require(std::ranges::count_if(results_, &Instruction::is_total) <= kMaxTotals,
          "it has too many totals");
  require(instructions_.size() <= kMaxInstructions, "it has too many instructions");
  require(passes_ <= kMaxPasses, "it has too many reductions in a row");
}

int64_t RowProgram::elements(const Instruction& buffer) const {
  return buffer.number ? columns_ / buffer.number : 1;
}

}  // namespace car
