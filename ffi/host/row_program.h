// A function of rows that runs as a call's epilogue. docs/internals/row-programs.md has the format.
//
// Its text may come from a stored file. Reading turns all of it into entries of the tables here and
// into numbers, and a kernel's source is written from those alone.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "shared/row_types.h"
#include "shared/spec.h"

namespace car {

// What an operation takes and gives.
enum class Form {
  kSum,       // the exchange's result
  kInput,     // the next operand; its number says whether that has columns
  kConstant,  // its number is the bits of a float32 or an int32
  kFloats,    // values of its own type, which is a float
  kNumbers,   // the same, or integers
  kBits,      // integers or booleans of its own type
  kCompare,   // two values of one type
  kSelect,    // a boolean, the value where that is false, and the one where it is true
  kConvert,
  kReduce,  // a value with columns; its number is the columns of a group, or 0 for the row
  kResult,  // a value; its number is the columns for each element, or 0 for one a row
};

struct Operation {
  std::string_view name;
  Form form;
  int values;           // that it reads
  bool rounds = false;  // whether its float32 result may lie between those of a narrower type
};

struct Instruction {
  const Operation* operation;
  Type type;
  std::array<int, 3> values{};  // earlier instructions
  uint32_t number = 0;

  bool wide = false;  // whether it may differ between the columns of a row
  int pass = 0;       // the first over the row in which it is known
  int place = 0;      // among the inputs, or among the results

  bool is(Form form) const { return operation->form == form; }
  bool reduces_row() const { return is(Form::kReduce) && number == 0; }
  bool is_gathered() const { return operation->name == "gathered"; }
  bool is_total() const { return operation->name == "total"; }
};

class RowProgram {
 public:
  static constexpr int kVersion = 1;
  static constexpr int kMaxInstructions = 256, kMaxPasses = 8;

  // Throws std::invalid_argument, naming what is wrong.
  RowProgram(std::string text, int64_t columns);

  const std::string& text() const { return text_; }
  const std::vector<Instruction>& instructions() const { return instructions_; }
  const std::vector<Instruction>& inputs() const { return inputs_; }
  const std::vector<Instruction>& results() const { return results_; }
  Type sum_type() const { return instructions_.front().type; }
  int passes() const { return passes_; }
  int widest_group() const { return widest_group_; }

  // In each row of an input or a result.
  int64_t elements(const Instruction& buffer) const;

  // The class RowEpilogue, for a kernel with these constants.
  std::string source(const Spec& spec) const;

 private:
  Instruction read(const std::string& line) const;
  void check(const Instruction& next) const;
  void add(Instruction next);

  std::string text_;
  int64_t columns_;
  std::vector<Instruction> instructions_, inputs_, results_;
  int passes_ = 1, widest_group_ = 0;
};

}  // namespace car
