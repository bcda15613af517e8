#include "host/call_site.h"

#include <algorithm>
#include <set>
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

// The sites that no device could run when they were made, as a stored program's may be.
std::mutex unplaced_mutex;
auto& unplaced = *new std::set<const CallSite*>;

}  // namespace

Limits whole(const runtime::Device& device) {
  return {device.multiprocessors, device.since_hopper(), device.since_hopper()};
}

CallSite::CallSite(Plan plan, std::string description, std::optional<Call> prototype)
    : plan_(std::move(plan)), description_(std::move(description)), prototype_(prototype) {
  if (!prototype_) return;
  const Wanted kernels = wanted();
  for (const auto& [kernel, architecture] : kernels) kernels::start_compiling(kernel, architecture);
  std::lock_guard lock(unplaced_mutex);
  if (kernels.empty()) unplaced.insert(this);
}

CallSite::~CallSite() {
  std::lock_guard lock(unplaced_mutex);
  unplaced.erase(this);
}

CallSite::Wanted CallSite::wanted() const {
  Wanted found;
  for (int ordinal : registry::ordinals()) {
    try {
      registry::Member member;
      if (!plan_.exchange->local) member = registry::find(plan_.group, ordinal);
      for (const Kernel& kernel : launch_on(ordinal, member, *prototype_).kernels()) {
        found.emplace_back(kernel, registry::device(ordinal).architecture);
      }
    } catch (const std::exception&) {
      // The program may never run on this device. If it does, it meets the same error there.
    }
  }
  return found;
}

void CallSite::start_unplaced() {
  Wanted all;
  std::unique_lock lock(unplaced_mutex);
  std::erase_if(unplaced, [&](const CallSite* site) {
    const Wanted own = site->wanted();
    all.insert(all.end(), own.begin(), own.end());
    return !own.empty();
  });
  lock.unlock();
  for (const auto& [kernel, architecture] : all) kernels::start_compiling(kernel, architecture);
}

Launch CallSite::launch_on(int ordinal, const registry::Member& member, Call call) const {
  const runtime::Device& device = registry::device(ordinal);
  Limits limits = member.group ? member.group->limits() : whole(device);
  limits.dependent_launch &= registry::dependent_launch_allowed();
  limits.matmul_multiprocessors = device.matmuls ? device.multiprocessors : 0;
  if (member.group) member.group->address(call.params.peers, member.rank, *plan_.exchange);
  call.params.peers.expected_partition = member.partition;
  if (call.aside) {
    try {
      return Launch(call, limits);
    } catch (const std::invalid_argument&) {
      // It was planned for a larger workspace, and the first channel has more room.
      call.aside = false;
    }
  }
  return Launch(std::move(call), limits);
}

void CallSite::load(Attachment& attached, int64_t run_id, const Call& call) try {
  const Launch launch = launch_on(attached.ordinal, attached.member, call);
  start_unplaced();
  launch.load(description_);
  attached.loaded = true;
  note(attached);
} catch (const std::exception& error) {
  refusal.note(run_id, error.what());
  throw;
}

CallSite::Attachment CallSite::attachment(int ordinal, int64_t run_id) try {
  std::lock_guard lock(mutex_);
  auto found = std::ranges::find(attachments_, ordinal, &Attachment::ordinal);
  if (plan_.exchange->local) {
    return found == attachments_.end() ? attachments_.emplace_back(ordinal) : *found;
  }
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

void CallSite::enter_run(int ordinal, int64_t run_id, const std::function<Call()>& bind) {
  Attachment attached = attachment(ordinal, run_id);
  if (Group* group = attached.member.group) group->enter_run(attached.member.rank, run_id);
  if (!attached.loaded) load(attached, run_id, bind());
}

void CallSite::barrier(int ordinal, int64_t run_id) {
  const registry::Member member = attachment(ordinal, run_id).member;
  member.group->barrier_in_run(member.rank, run_id, [&] { return refusal.covers(run_id); });
  refusal.throw_if_covers(run_id);
}

void CallSite::execute(int ordinal, int64_t run_id, Call call, void* stream,
                       const SideStream::Pair* pair) {
  Attachment attached = attachment(ordinal, run_id);
  // The CPU, on which the tests also run this, has no stage before this one.
  if (!attached.loaded) {
    if (runtime::is_capturing(stream)) {
      throw std::runtime_error("a call is being recorded before its program was initialised");
    }
    load(attached, run_id, call);
  }
  Group* const group = attached.member.group;
  const int rank = attached.member.rank;
  if (!group) return launch_on(ordinal, {}, std::move(call)).run(stream);

  const auto in_use = group->use();
  if (!group->is_open()) throw std::runtime_error("the connection was closed during a run");
  const Launch launch = launch_on(ordinal, attached.member, std::move(call));
  ++group->handled_calls;
  if (!attached.recorded && runtime::is_capturing(stream)) {
    ++group->recorded_calls;
    attached.recorded = true;
    note(attached);
  }
  auto run = [&] {
    if (!launch.aside()) return launch.run(stream);
    group->overlapped_calls +=
        SideStream::of(ordinal).start(stream, *pair, [&](void* side) { launch.run(side); });
  };
  if (attached.launched) return run();

  // A program's first run loads modules and allocates, and the driver can make that wait for any
  // running kernel of the process. So no rank spins until all are about to launch, and none goes on
  // until all have.
  auto refused = [&] { return refusal.covers(run_id); };
  group->name_call(launch.fingerprint(), description_);
  group->barrier(rank, refused);
  refusal.throw_if_covers(run_id);
  run();
  group->barrier(rank, refused);
  attached.launched = true;
  note(attached);
}

}  // namespace car
