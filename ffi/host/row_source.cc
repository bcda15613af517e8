// Writes a row program as a class for device/kernels/forward.cuh.
//
// Reductions over the row cut the program into passes. A pass computes what its results and its
// reductions need. A kernel that holds the row in registers keeps every value from the pass that
// first needs it. A general kernel holds only the sum, and computes the others again.
#include <algorithm>
#include <functional>
#include <set>

#include "host/row_program.h"

namespace car {
namespace {

using enum Form;
using std::string, std::to_string;

string type_of(const Instruction& made) { return "Type(" + to_string(int(made.type)) + ")"; }
string name_of(int value) { return "v" + to_string(value); }
string input_of(const Instruction& input) { return "in" + to_string(input.place) + "_"; }

// Whether every value of `from` is one of `to`.
bool holds(Type to, Type from) {
  if (to == from || from == Type::kBool) return true;
  return to == Type::kFloat32 || (is_float(to) && from == Type::kE4m3);
}

class Writer {
 public:
  Writer(const RowProgram& program, bool general)
      : program_(program), all_(program.instructions()), general_(general) {}

  string source() {
    line("class RowEpilogue : public RowFrame {");
    for (const Instruction& input : program_.inputs()) {
      line("Input<" + type_of(input) + ", " + to_string(input.number) + ", " +
           to_string(input.place) + "> " + input_of(input) + ";");
    }
    line("public:\nusing RowFrame::RowFrame;");
    line("CAR_DEVICE static void warm(const Params& p, uint32_t row) {");
    for (const Instruction& input : program_.inputs()) {
      line("decltype(" + input_of(input) + ")::warm(p, row);");
    }
    line("}\nCAR_DEVICE void prefetch() {");
    for (const Instruction& input : program_.inputs()) line("load_early(" + input_of(input) + ");");
    line("}\ntemplate <class SumOf, class Meanwhile, class Exchange>");
    line("CAR_DEVICE void run(SumOf sum_of, Meanwhile meanwhile, const Exchange& exchange) {");
    for (int value = 0; value < int(all_.size()); ++value) {
      if (all_[value].is(kResult)) continue;
      const string held = is_float(all_[value].type) ? "float" : "int32_t";
      line((all_[value].wide ? "Slice<" + held + ">" : held) + " " + name_of(value) + ";");
    }
    for (int pass = 0; pass < program_.passes(); ++pass) write_pass(pass);
    if (program_.passes() == 1) line("meanwhile();");
    line("}\n};");
    return text_;
  }

 private:
  void line(const string& text) { text_ += text + "\n"; }

  void write_pass(int pass) {
    std::vector<int> reductions, results;
    for (int value = 0; value < int(all_.size()); ++value) {
      const Instruction& made = all_[value];
      if (made.reduces_row() && made.pass == pass + 1) reductions.push_back(value);
      if (made.is(kResult) && made.pass == pass) results.push_back(value);
    }
    for (int value : reductions) line(reducer_of(value) + " r" + to_string(value) + ";");
    line("each_part([&](const Part& part) {");
    if (general_) std::erase_if(known_, [&](int value) { return all_[value].wide; });
    if (pass == 0) line("v0 = take_sum(part, sum_of(part), exchange);");
    if (pass > 0 && general_) line("v0 = kept_sum(part);");
    known_.insert(0);
    // Late loads all start before the first is waited for.
    std::set<int> needed;
    for (int value : reductions) collect(all_[value].values[0], needed);
    for (int value : results) collect(all_[value].values[0], needed);
    for (int value : needed) {
      if (all_[value].is(kInput)) line("load_late(" + input_of(all_[value]) + ", part);");
    }
    for (int value : needed) compute(value);
    for (int value : reductions) {
      line("include(r" + to_string(value) + ", part, " + spread(all_[value].values[0]) + ");");
    }
    for (int value : results) store(all_[value]);
    line("});");
    finish(reductions, pass == 0);
  }

  void collect(int value, std::set<int>& needed) const {
    if (known_.contains(value) || !needed.insert(value).second) return;
    for (int i = 0; i < all_[value].operation->values; ++i) collect(all_[value].values[i], needed);
  }

  string reducer_of(int value) const { return "Reduction<" + function_of(all_[value]) + ">"; }

  static string function_of(const Instruction& made) {
    const string name = "op::" + string(made.operation->name);
    return made.is(kConvert) ? name + "<" + type_of(made) + ">" : name;
  }

  string spread(int value) const {
    return all_[value].wide ? name_of(value) : "spread(" + name_of(value) + ")";
  }

  void compute(int value) {
    const Instruction& made = all_[value];
    const string name = name_of(value);
    if (made.is(kInput)) {
      line(name + " = " + input_of(made) + ".values();");
    } else if (made.is(kConstant)) {
      line(name + " = bits_as<decltype(" + name + ")>(" + to_string(made.number) + "u);");
    } else if (made.is(kReduce)) {
      line(name + " = in_groups<" + function_of(made) + ", " + to_string(made.number) + ">(" +
           spread(made.values[0]) + ");");
    } else {
      string arguments;
      for (int i = 0; i < made.operation->values; ++i) {
        arguments += (i ? ", " : "") + name_of(made.values[i]);
        if (all_[made.values[i]].wide) arguments += "[i]";
      }
      line((made.wide ? "CAR_EACH " + name + "[i]" : name) + " = " + function_of(made) + "(" +
           arguments + ");");
    }
    settle(value);
  }

  // Whether an operation reads it. Storing rounds by itself.
  bool is_read(int value) const {
    return std::ranges::any_of(all_, [&](const Instruction& later) {
      const auto first = later.values.begin();
      return !later.is(kResult) && std::count(first, first + later.operation->values, value);
    });
  }

  void settle(int value) {
    const Instruction& made = all_[value];
    const bool widens = made.is(kConvert) && holds(made.type, all_[made.values[0]].type);
    if (made.operation->rounds && !widens && bytes_of(made.type) < 4 && is_read(value)) {
      line(name_of(value) + " = rounded_to<" + type_of(made) + ">(" + name_of(value) + ");");
    }
    known_.insert(value);
  }

  void store(const Instruction& result) {
    const int value = result.values[0];
    if (result.is_total()) {
      const auto first = program_.results().begin();
      const int which =
          std::count_if(first, first + result.place, std::mem_fn(&Instruction::is_total));
      return line("add_to_total(" + to_string(which) + ", " + spread(value) + ");");
    }
    line("store<" + type_of(result) + ", " + to_string(result.number) + ", " +
         to_string(result.is_gathered()) + ">(" + to_string(result.place) + ", part, " +
         (result.number ? spread(value) : name_of(value)) + ");");
  }

  // Two reductions of a kind take the time of one.
  void finish(std::vector<int> reductions, bool first) {
    auto is_sum = [&](int value) { return all_[value].operation->name == "reduce_sum"; };
    for (size_t i = 0; i < reductions.size(); first = false) {
      const int one = reductions[i++];
      std::vector<int> together = {one};
      if (i < reductions.size() && is_sum(reductions[i]) == is_sum(one)) {
        together.push_back(reductions[i++]);
      }
      string arguments;
      for (int value : together) arguments += ", r" + to_string(value);
      line(string("reduce(exchange, ") + (first ? "meanwhile" : "[] {}") + arguments + ");");
      for (int value : together) {
        line(name_of(value) + " = r" + to_string(value) + ".total;");
        settle(value);
      }
    }
  }

  const RowProgram& program_;
  const std::vector<Instruction>& all_;
  const bool general_;
  std::set<int> known_;
  string text_;
};

}  // namespace

std::string RowProgram::source(const Spec& spec) const {
  return "#include \"device/stages/row_frame.cuh\"\nnamespace car {\n" +
         Writer(*this, spec.rows == Rows::kGeneral).source() + "}\n";
}

}  // namespace car
