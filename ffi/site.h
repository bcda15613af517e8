// One custom call in one compiled program: its attributes, and the group that it attached to on
// each device when it first ran there.
#pragma once

#include "attributes.h"
#include "registry.h"

namespace car {

class Site {
 public:
  explicit Site(const AttributeReader& read) : attributes_(read) {}

  // Before every run of the program, including those that only replay a command buffer.
  void enter_run(int ordinal, int64_t run_id);

  // Launches the call, or records it if the stream is being captured.
  void execute(int ordinal, int64_t run_id, std::span<const Buffer> buffers, size_t operands,
               void* stream);

 private:
  struct Attachment {
    int ordinal;
    registry::Member member;
    bool launched = false, recorded = false;
  };

  // Attaches if need be, and throws unless the group can run the call.
  Attachment attachment(int ordinal, int64_t run_id);
  void note(const Attachment& changed);
  bool exchanges() const { return attributes_.exchange.kind != ExchangeKind::kNone; }

  const Attributes attributes_;
  std::mutex mutex_;
  std::vector<Attachment> attachments_;
};

}  // namespace car
