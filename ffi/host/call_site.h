// One custom call in one compiled program, and the group that it attached to on each device when it
// first ran there.
#pragma once

#include <optional>
#include <vector>

#include "host/registry.h"
#include "host/side_stream.h"

namespace car {

// The ranks that a call was compiled for, and how they exchange.
struct Plan {
  std::string group;  // a key of the registry
  const Exchange* exchange;
  uint32_t world;
  int ranks;  // in one launch
};

class CallSite {
 public:
  // `description` is the call in words, for errors. A `prototype` is the call on buffers that have
  // no addresses yet. With one, its kernels start to compile for every device that could run it.
  CallSite(Plan plan, std::string description, std::optional<Call> prototype = std::nullopt);
  ~CallSite();

  // Before every run of the program, including those that only replay a command buffer. All of a
  // program's sites come here before any launches, so this is where they get their kernels.
  void enter_run(int ordinal, int64_t run_id, const std::function<Call()>& bind);

  // Holds this device's thread until the process's other ranks have come as far in the run.
  void barrier(int ordinal, int64_t run_id);

  // Launches the call, or records it if the stream is being captured. A start has a `pair`.
  void execute(int ordinal, int64_t run_id, Call call, void* stream,
               const SideStream::Pair* pair = nullptr);

 private:
  struct Attachment {
    int ordinal;
    registry::Member member;
    bool loaded = false, launched = false, recorded = false;
  };

  // Attaches if need be, and throws unless the group can run the call.
  Attachment attachment(int ordinal, int64_t run_id);
  void note(const Attachment& changed);
  Launch launch_on(int ordinal, const registry::Member& member, Call call) const;
  void load(Attachment& attached, int64_t run_id, const Call& call);

  using Wanted = std::vector<std::pair<Kernel, int>>;  // each with an architecture
  Wanted wanted() const;
  static void start_unplaced();

  const Plan plan_;
  const std::string description_;
  const std::optional<Call> prototype_;
  std::mutex mutex_;
  std::vector<Attachment> attachments_;
};

// What a call may take of a GPU that it has to itself.
Limits whole(const runtime::Device& device);

}  // namespace car
