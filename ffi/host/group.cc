#include "host/group.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <thread>
#include <utility>

namespace car {
namespace {

constexpr char kRecover[] = ". The results since then are NaN; call connect again on every rank";
// If one device's run fails, XLA aborts the process unless the others return within 10 s.
constexpr double kBarrierSeconds = 4;
constexpr uint64_t kEpochMask = ~uint64_t{0} >> kEpochShift;

uint64_t load(uint64_t& word) { return std::atomic_ref(word).load(std::memory_order_acquire); }

// The bfloat16 bits of a small whole number times a power of two, so that every order of adding
// gives the same sum. The sum of over 22 ranks is rounded, to even.
uint16_t proof_value(int number, int index) {
  const uint32_t bits = std::bit_cast<uint32_t>(std::ldexp(float(number), index % 61));
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

}  // namespace

Call proof_call(int world, bool stacked, const std::string& exchange, char* workspace,
                uint32_t workspace_bytes) {
  // A row for each rank, so that each takes its turn as an owner.
  Call call{.spec = {.world = world},
            .exchange = &exchange_named(exchange, false),
            .elements = kProofValues,
            .columns = kProofColumns,
            .ranks = stacked ? world : 1};
  call.params.x = {workspace + offsetof(Control, proof_in), workspace_bytes};
  call.params.out_residual = {workspace + offsetof(Control, proof_out), workspace_bytes};
  call.params.peers.workspace_bytes = workspace_bytes;
  return call;
}

Group::Group(uintptr_t base, uint32_t world, uint32_t workspace_bytes, Limits limits, bool stacked)
    : base_(reinterpret_cast<char*>(base)),
      world_(world),
      workspace_bytes_(workspace_bytes),
      limits_(limits),
      stacked_(stacked),
      host_(static_cast<HostPage*>(runtime::allocate_mapped(sizeof(HostPage)))) {}

Control* Group::control(int rank, bool aside) const {
  const uint32_t offset = aside ? side_channel_at(workspace_bytes_) : 0;
  return reinterpret_cast<Control*>(base_ + uint64_t(rank) * workspace_bytes_ + offset);
}

void Group::reset(int rank, uint64_t epoch, double timeout) {
  auto fresh = std::make_unique<Control>();
  first_epoch_ = epoch;
  fresh->counter = epoch << kEpochShift;
  fresh->expected_epoch = epoch;
  fresh->host = host_;
  for (auto& headers : fresh->headers) std::ranges::fill(headers, (epoch - 1) << 32);
  std::ranges::fill(fresh->flags, epoch << kFlagEpochShift);
  for (int i = 0; i < kProofValues; ++i) fresh->proof_in[i] = proof_value(rank + 1, i);
  runtime::fill(control(rank), 0xFF, workspace_bytes_);
  for (bool aside : {false, true})
    runtime::copy(control(rank, aside), fresh.get(), sizeof(Control));
  set_timeout(rank, timeout);
  *host_ = {};
  reported_ = out_of_order_ = false;
}

void Group::set_timeout(int rank, double seconds) {
  const uint64_t nanoseconds = seconds * 1e9;
  for (bool aside : {false, true}) {
    runtime::copy(&control(rank, aside)->timeout_ns, &nanoseconds, sizeof(nanoseconds));
  }
  timeout_ = seconds;
}

void Group::set_multicast(uintptr_t view, bool enabled) {
  multicast_view_ = reinterpret_cast<char*>(view);
  multicast_ = enabled;
}

void Group::address(Peers& peers, int rank, const Exchange& exchange) const {
  peers.workspaces = base_;
  peers.workspace_bytes = workspace_bytes_;
  peers.rank = rank;
  peers.multicast_view = exchange.multicast ? multicast_view_ : nullptr;
}

Launch Group::proof(int rank, const std::string& exchange) const {
  char* const workspace = reinterpret_cast<char*>(control(rank));
  Call call = proof_call(world_, stacked_, exchange, workspace, workspace_bytes_);
  address(call.params.peers, rank, *call.exchange);
  return Launch(call, {limits_.multiprocessors, limits_.clusters, false, limits_.blocks_each});
}

void Group::load_proofs(const std::vector<std::string>& exchanges) const {
  const int architecture = runtime::describe().architecture;
  for (const std::string& exchange : exchanges) {
    kernels::start_compiling(proof(0, exchange).kernels().front(), architecture);
  }
  for (const std::string& exchange : exchanges) {
    proof(0, exchange).load("the self-test of " + exchange);
  }
}

void Group::start_proof(int rank, const std::string& exchange) {
  if (stacked_ && rank != 0) return;
  const Launch launch = proof(rank, exchange);
  name_call(launch.fingerprint(), "the self-test of " + exchange);
  launch.run(nullptr);
}

std::string Group::finish_proof(int rank) {
  std::array<uint16_t, kProofValues> sums;
  runtime::copy(sums.data(), control(rank)->proof_out, sizeof(sums));
  runtime::fill(control(rank)->proof_out, 0, sizeof(sums));
  if (std::string text = failure(rank); !text.empty()) return text.substr(0, text.find(kRecover));
  for (int i = 0; i < kProofValues; ++i) {
    const uint16_t expected = proof_value(world_ * (world_ + 1) / 2, i);
    if (sums[i] != expected) return "rank " + std::to_string(rank) + " got a wrong sum";
  }
  return "";
}

uint64_t Group::epoch_of(const Control* channel) const {
  uint64_t counter;
  runtime::copy(&counter, &channel->counter, sizeof(counter));
  return counter >> kEpochShift;
}

uint64_t Group::epoch(int rank) const {
  return (epoch_of(control(rank)) + calls_aside(rank)) & kEpochMask;
}

uint64_t Group::calls_aside(int rank) const {
  return (epoch_of(control(rank, true)) - first_epoch_) & kEpochMask;
}

std::string Group::failure(int rank) const {
  if (std::string text = host_failure(); !text.empty()) return text;
  // A peer may have left word of a failure that no kernel of ours has read yet.
  Failure failure;
  runtime::copy(&failure.bits, &control(rank)->failure, sizeof(failure.bits));
  if (failure.bits) return describe(failure, 0);
  // The next call would notice that two ran at once, but there may be no next call.
  for (bool aside : {false, true}) {
    const uint64_t calls = epoch_of(control(rank, aside));
    uint32_t expected;
    runtime::copy(&expected, &control(rank, aside)->expected_epoch, sizeof(expected));
    if (int32_t(uint32_t(calls) - expected) <= 0) continue;
    return describe(Failure::of(FailureKind::kOverlapped, rank, rank, calls - 1), 0);
  }
  return "";
}

std::string Group::host_failure() const {
  if (out_of_order_) {
    return std::string(
               "two threads ran programs at once, and the devices of one group started "
               "them in different orders; run them from one thread, or under a lock") +
           kRecover;
  }
  // The rank that found a failure knows the most about it.
  for (bool own_only : {true, false}) {
    for (uint32_t rank = 0; rank < world_; ++rank) {
      const Failure failure{load(host_->reports[rank].failure)};
      if (!failure.bits || (own_only && uint32_t(failure.reporter()) != rank)) continue;
      return describe(failure, load(host_->reports[rank].fingerprints));
    }
  }
  return "";
}

std::string Group::describe(Failure failure, uint64_t fingerprints) const {
  std::lock_guard lock(mutex_);
  auto named = [&](uint32_t fingerprint) {
    auto found = calls_.find(fingerprint);
    return found == calls_.end() ? "" : " (" + found->second + ")";
  };
  const std::string call = "call " + std::to_string(failure.epoch()) + named(fingerprints);
  const std::string reporter = "rank " + std::to_string(failure.reporter());
  const std::string culprit = "rank " + std::to_string(failure.culprit());
  std::ostringstream text;
  switch (failure.kind()) {
    case FailureKind::kMissing:
      text << culprit << " did not start " << call << " within the timeout of " << timeout_ << " s";
      break;
    case FailureKind::kStalled:
      text << culprit << " started " << call << ", but its data did not arrive within the timeout "
           << "of " << timeout_ << " s";
      break;
    case FailureKind::kDisagreed:
      text << "ranks disagree about " << call << ": " << culprit << " made another call"
           << named(fingerprints >> 32) << " than " << reporter
           << "; shapes, dtypes, options and the order of calls must be equal on all ranks";
      break;
    case FailureKind::kMisplaced:
      text << call << " ran on a mesh whose devices are in another order than the connected one ("
           << culprit << " is misplaced); connect that mesh before its programs first run";
      break;
    case FailureKind::kOverlapped:
      text << culprit << " ran " << call << " at the same time as another on the same workspace; "
           << "a program's calls must run on one stream, in turn";
      break;
    default:
      text << call << " was abandoned while " << reporter << " waited for " << culprit;
  }
  return text.str() + kRecover;
}

void Group::open(RankSet local_ranks) {
  std::lock_guard lock(mutex_);
  local_ranks_ = local_ranks;
  std::ranges::fill(arrivals_, 0);
  std::ranges::fill(barrier_run_, std::nullopt);
  std::ranges::fill(runs_entered_, 0);
  runs_logged_ = 0;
  open_ = true;
}

void Group::close() {
  open_ = false;
  ++generation_;
  std::unique_lock lock(use_);
}

void Group::abort() { std::atomic_ref(host_->abort).store(1); }

void Group::resume() { std::atomic_ref(host_->abort).store(0); }

bool Group::aborted() const { return load(host_->abort); }

void Group::abort_after(double seconds) {
  std::thread([this, seconds, generation = generation_.load()] {
    std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
    if (generation_ == generation) abort();
  }).detach();
}

void Group::require_healthy() {
  bool failed = out_of_order_;
  for (uint32_t rank = 0; rank < world_; ++rank) failed |= load(host_->reports[rank].failure) != 0;
  if (!failed) return;
  reported_ = true;
  throw std::runtime_error("CollectiveError: " + host_failure());
}

void Group::name_call(uint32_t fingerprint, const std::string& description) {
  std::lock_guard lock(mutex_);
  calls_.emplace(fingerprint, description);
}

void Group::enter_run(int rank, int64_t run_id) {
  if (local_ranks_.count() == 1) return;
  {
    std::lock_guard lock(mutex_);
    if (runs_entered_[rank] && last_run_[rank] == run_id) return;
    last_run_[rank] = run_id;
    const uint64_t position = runs_entered_[rank]++;
    if (position == runs_logged_) run_log_[runs_logged_++ % kRunsKept] = run_id;
    if (position + kRunsKept < runs_logged_ || run_log_[position % kRunsKept] == run_id) return;
  }
  out_of_order_ = true;
  abort();
  require_healthy();
}

bool Group::all_local(const std::function<bool(uint32_t rank)>& holds) const {
  for (uint32_t rank = 0; rank < world_; ++rank) {
    if (local_ranks_[rank] && !holds(rank)) return false;
  }
  return true;
}

void Group::wait_until(std::unique_lock<std::mutex>& lock, double seconds,
                       const std::function<bool()>& done) {
  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
  while (!done() && !aborted() && Clock::now() < deadline) {
    arrived_.wait_for(lock, std::chrono::milliseconds(10));
  }
}

void Group::barrier(int rank, const std::function<bool()>& give_up) {
  if (local_ranks_.count() == 1) return;
  std::unique_lock lock(mutex_);
  const uint64_t arrival = ++arrivals_[rank];
  arrived_.notify_all();
  wait_until(lock, kBarrierSeconds, [&] {
    return all_local([&](uint32_t other) { return arrivals_[other] >= arrival; }) || give_up();
  });
}

void Group::barrier_in_run(int rank, int64_t run_id, const std::function<bool()>& give_up) {
  if (local_ranks_.count() == 1) return;
  std::unique_lock lock(mutex_);
  if (std::exchange(barrier_run_[rank], run_id) == run_id) return;
  const uint64_t earlier = runs_released_;
  if (all_local([&](uint32_t other) { return barrier_run_[other] == run_id; })) {
    ++runs_released_;
    arrived_.notify_all();
  }
  wait_until(lock, std::min(kBarrierSeconds, timeout_),
             [&] { return runs_released_ != earlier || give_up(); });
}

}  // namespace car
