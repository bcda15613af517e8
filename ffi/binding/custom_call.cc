#include "binding/custom_call.h"

namespace car::binding {

CustomCall::CustomCall(AttributeReader& read, Roles&& roles)
    : collective_(read, roles),
      windows_(read),
      description_(read.text({.name = "call", .otherwise = "an unnamed call"})),
      operands_(roles.operands()),
      buffers_(roles.buffers()) {
  const std::string program = read.text({.name = "program", .otherwise = ""});
  if (!program.empty()) description_ += " in " + program;
  const std::string sizes = read.text({.name = "leaves", .otherwise = ""});
  if (sizes.empty()) {
    source_.emplace(read, roles);
    const std::string text = read.text({.name = "row_program", .otherwise = ""});
    if (!text.empty()) {
      row_program_.emplace(read, roles, text, source_->columns());
    } else {
      epilogue_.emplace(read, roles, source_->columns());
      matmuls_.emplace(read, roles);
    }
  } else {
    leaves_.emplace(read, roles, sizes);
  }
  // No kernel reads these. They order the call, and give results what lies outside their windows.
  roles.operand("ticket");
  roles.result("ticket");
  for (int i = 0; i < kMaxProgramResults; ++i) roles.operand("rest" + std::to_string(i));
  // These come first, since a misspelt name would otherwise show as a default that does not suit.
  read.require_all_read();
  roles.require_all_claimed();
  if (source_) source_->check(shares());
  collective_.check();
  const Exchange& exchange = *plan().exchange;
  if (leaves_) leaves_->check(exchange);
  if (epilogue_) epilogue_->check(exchange, collective_.halves());
  if (row_program_) row_program_->check(exchange, collective_.halves());
  if (matmuls_) matmuls_->check(source_->x(), exchange);
  identity_ = read.identity();
}

Call CustomCall::bind(std::span<Buffer> given, size_t operands) const {
  require(operands == operands_ && given.size() == buffers_,
          "the call's buffers are not those that its attributes list");
  windows_.narrow(given);
  const Buffers buffers(given, plan().ranks);
  Call call{.identity = identity_};
  if (leaves_) leaves_->options().bind(call);
  if (epilogue_) epilogue_->options().bind(call);
  if (source_) source_->bind(buffers, call, shares());
  collective_.bind(buffers, call);
  if (leaves_) leaves_->bind(buffers, call);
  if (epilogue_) epilogue_->bind(buffers, call);
  if (row_program_) row_program_->bind(buffers, call);
  if (matmuls_) matmuls_->bind(buffers, call);
  return call;
}

}  // namespace car::binding
