// One ordered group of ranks, as one process sees it. Python maps the memory; this gives it
// meaning. A Group lives as long as the process, because recorded command buffers hold its
// addresses.
#pragma once

#include <atomic>
#include <bit>
#include <bitset>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <string>

#include "host/launch.h"
#include "shared/workspace_layout.h"

namespace car {

using RankSet = std::bitset<kMaxWorld>;

// The sum of known values with which `connect` tests an exchange.
Call proof_call(int world, bool stacked, const std::string& exchange, char* workspace,
                uint32_t workspace_bytes);

class Group {
 public:
  Group(uintptr_t base, uint32_t world, uint32_t workspace_bytes, Limits limits, bool stacked);

  uint32_t world() const { return world_; }
  bool stacked() const { return stacked_; }
  const Limits& limits() const { return limits_; }

  // Set-up, and reading a rank's state. The rank's context must be current.
  void reset(int rank, uint64_t epoch, double timeout);
  void set_timeout(int rank, double seconds);
  void set_multicast(uintptr_t view, bool enabled);
  void load_proofs(const std::vector<std::string>& exchanges) const;  // before any rank starts one
  void start_proof(int rank, const std::string& exchange);
  std::string finish_proof(int rank);
  uint64_t epoch(int rank) const;  // which counts the calls of both channels
  uint64_t calls_aside(int rank) const;
  std::string failure(int rank) const;

  // Launches hold `use()` so that the memory cannot be unmapped under them.
  void open(RankSet local_ranks);
  void close();
  bool is_open() const { return open_; }
  std::shared_lock<std::shared_mutex> use() { return std::shared_lock(use_); }

  // Makes waiting kernels give up: now, or if the group is still open after `seconds`.
  void abort();
  void abort_after(double seconds);
  void resume();  // later kernels wait again; a failure stays

  void address(Peers& peers, int rank, const Exchange& exchange) const;
  bool has_multicast() const { return multicast_; }

  // Throws if a call has failed, without touching the GPU.
  void require_healthy();
  bool reported() const { return reported_; }
  void name_call(uint32_t fingerprint, const std::string& description);

  // Calls that a handler launched or recorded, and those that it recorded into a command buffer for
  // the first time. A replay shows in neither.
  std::atomic<uint64_t> handled_calls = 0, recorded_calls = 0;
  // Those on the side stream, past which the program went on.
  std::atomic<uint64_t> overlapped_calls = 0;

  // Fails the group, and throws, if this process's ranks start programs in different orders.
  void enter_run(int rank, int64_t run_id);

  // Each waits for this process's other ranks, until `give_up()` or for a few seconds at most.
  // A rank waits in `barrier` every time, and in `barrier_in_run` once in a run.
  void barrier(int rank, const std::function<bool()>& give_up);
  void barrier_in_run(int rank, int64_t run_id, const std::function<bool()>& give_up);

 private:
  static constexpr int kRunsKept = 4096;

  Control* control(int rank, bool aside = false) const;
  Launch proof(int rank, const std::string& exchange) const;
  uint64_t epoch_of(const Control* channel) const;
  bool all_local(const std::function<bool(uint32_t rank)>& holds) const;
  void wait_until(std::unique_lock<std::mutex>& lock, double seconds,
                  const std::function<bool()>& done);
  bool aborted() const;
  std::string host_failure() const;
  std::string describe(Failure failure, uint64_t fingerprints) const;

  char* const base_;
  const uint32_t world_, workspace_bytes_;
  const Limits limits_;
  const bool stacked_;
  HostPage* const host_;

  char* multicast_view_ = nullptr;
  bool multicast_ = false;
  double timeout_ = 0;
  std::atomic<uint64_t> first_epoch_ = 0;
  RankSet local_ranks_;
  std::atomic<bool> open_ = false, reported_ = false, out_of_order_ = false;
  std::atomic<uint64_t> generation_ = 0;
  std::shared_mutex use_;

  mutable std::mutex mutex_;
  std::condition_variable arrived_;
  std::map<uint32_t, std::string> calls_;
  uint64_t arrivals_[kMaxWorld] = {}, runs_released_ = 0;
  std::optional<int64_t> barrier_run_[kMaxWorld];
  uint64_t runs_entered_[kMaxWorld] = {}, runs_logged_ = 0;
  int64_t run_log_[kRunsKept] = {};
  int64_t last_run_[kMaxWorld] = {};
};

}  // namespace car
