#include "host/call_site.h"

#include <algorithm>
#include <stdexcept>

namespace car {
namespace {

// The last run that some device refused. Its other devices need not wait for that one, and they
// repeat the reason because JAX shows the error of one device only.
class Refusal {
 public:
  void note(int64_t run_id, const char* reason) {
    std::lock_guard lock(mutex_);
    reason_ = reason;
    run_id_ = run_id;
  }

  bool covers(int64_t run_id) const { return run_id_ == run_id; }

  void throw_if_covers(int64_t run_id) {
    std::lock_guard lock(mutex_);
    if (covers(run_id)) throw std::runtime_error(reason_);
  }

 private:
  std::mutex mutex_;
  std::atomic<int64_t> run_id_ = -1;
  std::string reason_;
};

Refusal& refusal = *new Refusal;  // XLA's threads may outlive static objects

}  // namespace

CallSite::Attachment CallSite::attachment(int ordinal, int64_t run_id) try {
  std::lock_guard lock(mutex_);
  auto found = std::ranges::find(attachments_, ordinal, &Attachment::ordinal);
  if (found == attachments_.end()) {
    found = attachments_.insert(found, {ordinal, registry::find(plan_.group, ordinal)});
  } else if (!found->member.group->is_open()) {
    const registry::Member member = registry::find(plan_.group, ordinal);
    if (found->recorded) {
      throw std::runtime_error(
          "this program recorded a command buffer for a connection that is closed; connect the "
          "same devices with the same settings again, or recompile it after jax.clear_caches()");
    }
    *found = {ordinal, member};
  }
  Group& group = *found->member.group;
  if (group.world() != plan_.world || group.stacked() != (plan_.ranks > 1)) {
    throw std::invalid_argument("world and ranks do not match the group " + plan_.group);
  }
  if (plan_.exchange->multicast && !group.has_multicast()) {
    throw std::runtime_error(
        "this program was compiled for multicast, which its connection lacks; connect with "
        "multicast=True, or recompile it while connected");
  }
  group.require_healthy();
  return *found;
} catch (const std::exception& error) {
  refusal.note(run_id, error.what());
  throw;
}

void CallSite::note(const Attachment& changed) {
  std::lock_guard lock(mutex_);
  *std::ranges::find(attachments_, changed.ordinal, &Attachment::ordinal) = changed;
}

void CallSite::enter_run(int ordinal, int64_t run_id) {
  registry::device(ordinal);
  if (plan_.exchange->local) return;
  const registry::Member member = attachment(ordinal, run_id).member;
  member.group->enter_run(member.rank, run_id);
}

void CallSite::meet(int ordinal, int64_t run_id) {
  const registry::Member member = attachment(ordinal, run_id).member;
  member.group->meet_in_run(member.rank, run_id, [&] { return refusal.covers(run_id); });
  refusal.throw_if_covers(run_id);
}

void CallSite::execute(int ordinal, int64_t run_id, Call call, void* stream) {
  const bool dependent_launch = registry::dependent_launch_allowed();
  const runtime::Device& device = registry::device(ordinal);
  auto here = [&](Limits limits) {
    limits.dependent_launch &= dependent_launch;
    limits.product_multiprocessors = device.products ? device.multiprocessors : 0;
    return limits;
  };
  if (plan_.exchange->local) {
    return Launch(call, here({device.multiprocessors, device.hopper, device.hopper})).run(stream);
  }

  Attachment attached = attachment(ordinal, run_id);
  auto [group, rank, partition] = attached.member;
  const auto in_use = group->use();
  if (!group->is_open()) throw std::runtime_error("the connection was closed during a run");
  group->address(call.params.peers, rank, *plan_.exchange);
  call.params.peers.expected_partition = partition;
  const Launch launch(call, here(group->limits()));
  ++group->handled_calls;
  if (!attached.recorded && runtime::is_capturing(stream)) {
    ++group->recorded_calls;
    attached.recorded = true;
    note(attached);
  }
  if (attached.launched) return launch.run(stream);

  // A program's first run loads modules and allocates, and the driver can make that wait for any
  // running kernel of the process. So no rank spins until all are about to launch, and none goes on
  // until all have.
  auto refused = [&] { return refusal.covers(run_id); };
  group->name_call(launch.fingerprint(), description_);
  if (plan_.exchange->paired) group->name_call(launch.pair_fingerprint(), description_);
  group->meet(rank, refused);
  refusal.throw_if_covers(run_id);
  launch.run(stream);
  group->meet(rank, refused);
  attached.launched = true;
  note(attached);
}

}  // namespace car
