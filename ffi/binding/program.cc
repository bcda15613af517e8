#include "binding/program.h"

#include <algorithm>
#include <iterator>
#include <sstream>

#include "shared/workspace_layout.h"

namespace car::binding {
namespace {

Element element_of(Type type) {
  using enum Element;
  constexpr Element kElements[] = {kBfloat16, kFloat16, kFloat32, kE4m3, kInt32, kInt8, kBool};
  return kElements[int(type)];
}

}  // namespace

Program::Program(AttributeReader& read, Roles& roles, std::string text, int64_t columns)
    : columns_(columns) {
  require(columns > 0, "a row program needs columns");
  program_ = std::make_shared<RowProgram>(std::move(text), columns);
  std::istringstream repeats(read.text({.name = "repeats", .otherwise = ""}));
  repeats_ = {std::istream_iterator<uint32_t>(repeats), {}};
  require(repeats.eof() && repeats_.size() == program_->inputs().size() &&
              !std::ranges::count(repeats_, 0),
          "repeats must have a positive number for each input");
  for (const Instruction& input : program_->inputs()) {
    inputs_.push_back(roles.operand("in" + std::to_string(input.place)));
  }
  for (const Instruction& result : program_->results()) {
    results_.push_back(roles.result("out" + std::to_string(result.place)));
  }
  scratch_ = roles.result("scratch");
}

void Program::check(const Exchange& exchange, Halves halves) const {
  for (const auto* roles : {&inputs_, &results_}) {
    for (const Role& role : *roles) require(bool(role), (role.in_words() + " is missing").c_str());
  }
  require(!exchange.squares,
          "a row program goes with an all-reduce, a reduce-scatter or an all-gather");
  require(std::ranges::any_of(program_->results(), &Instruction::is_gathered) ==
              (exchange.sharded && halves != Halves::kScatter),
          "gathered results go with an all-gather");
  require(scratch_ || std::ranges::none_of(program_->results(), &Instruction::is_total),
          "totals need scratch");
  require(scratch_ || program_->passes() == 1 || columns_ <= kSharedRowColumns,
          "rows this wide need scratch");
}

void Program::bind(const Buffers& buffers, Call& call) const {
  Spec& s = call.spec;
  require(Type(s.dtype) == program_->sum_type(), "x does not have the dtype of the program's sum");
  call.row_program = program_;
  s.program = true;
  s.norm = program_->passes() > 1;
  s.widest_group = program_->widest_group();
  const int64_t all_rows = call.elements / columns_;
  const int64_t shares = call.exchange->sharded ? s.world : 1, rows = all_rows / shares;
  require(all_rows % shares == 0, "the ranks must have equal shares of a program's rows");
  bind_inputs(buffers, call, rows);
  for (const Instruction& result : program_->results()) {
    const int64_t each = program_->elements(result);
    if (result.is_total()) {
      call.params.totals.results[s.totals++] =
          buffers.tensor(results_[result.place], Element::kFloat32, each, kWordBytes);
      continue;
    }
    call.program_buffers.results[result.place] =
        buffers.tensor(results_[result.place], element_of(result.type),
                       (result.is_gathered() ? all_rows : rows) * each, kWordBytes);
    if (!result.is_gathered()) continue;
    const int64_t bytes = each * bytes_of(result.type);
    require(s.record_words * int64_t{kWordBytes} + bytes <= kMaxColumns,
            "the gathered rows are too wide");
    call.program_buffers.record_bytes[result.place] = bytes;
    s.record_words += ceil_div(bytes, kWordBytes);
  }
  s.program_results = results_.size();
  if (scratch_) {
    const int64_t row = s.totals ? s.totals * columns_ : round_up(columns_, 8);
    call.scratch_rows =
        std::clamp<int64_t>(buffers.count(scratch_) / row, 1, s.totals ? INT32_MAX : kMaxBlocks);
    call.params.scratch =
        buffers.tensor(scratch_, Element::kFloat32, call.scratch_rows * row, kWordBytes);
  }
}

void Program::bind_inputs(const Buffers& buffers, Call& call, int64_t rows) const {
  Spec& s = call.spec;
  for (const Instruction& input : program_->inputs()) {
    const Role& role = inputs_[input.place];
    const int64_t each = program_->elements(input), repeats = repeats_[input.place];
    const int64_t own = std::clamp<int64_t>(buffers.count(role) / each, 1, rows);
    require(rows % repeats == 0 && rows / repeats % own == 0,
            "an input's rows, each repeated, must divide the call's");
    call.program_buffers.inputs[input.place] = {
        buffers.tensor(role, element_of(input.type), own * each, input.wide ? kWordBytes : 0),
        uint32_t(repeats), uint32_t(own)};
    if (own > 1) (own == rows ? s.inputs_by_row : s.inputs_by_run) |= 1 << input.place;
    if (input.wide) s.program_words += ceil_div(bytes_of(input.type), s.element_bytes());
  }
}

}  // namespace car::binding
