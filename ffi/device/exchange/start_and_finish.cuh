// One-shot in two kernels, between which any others may run, and other calls too.
//   Start:  unless a message is pending on the pair's channel, push each row to every rank there.
//           The ticket names that message, or none.
//   Finish: if the ticket names the pending message, poll for it, add and clear. If not, run a
//           whole one-shot on the usual channel.
// So every order of starts and finishes gives the right sums, and ranks that share one decide
// alike.
#pragma once

#include "device/exchange/hooks.cuh"
#include "device/transport/lamport.cuh"

namespace car {

class PairChannel : public Hooks {
 public:
  CAR_DEVICE PairChannel(const Params& p, const Team& team) : Hooks(p, team), link_(p) {}

 protected:
  static constexpr uint32_t kNoMessage = 0;

  // Neither count reaches its next epoch before all of this kernel's blocks have read it.
  struct State {
    uint32_t ticket;  // of the message that is pending, or else of the next
    bool pending;
  };

  CAR_DEVICE Control* control() const { return control_of(p_.pair, own_rank(p_.pair)); }

  CAR_DEVICE State read_state() const {
    const uint64_t finishes = ptx::load_relaxed(&control()->counter) >> kEpochShift;
    const uint64_t starts = ptx::load_relaxed(&control()->starts) >> kEpochShift;
    return {uint32_t(finishes) << 1 | 1, starts != finishes};
  }

  CAR_DEVICE void open(const Peers& channel) {
    link_.use(channel);
    link_.open(link_.load_start());
  }

  CAR_DEVICE uint32_t offset(int slot, const Part& part) {
    return slot * kWorld * kSpec.row_bytes + Lamport(link_).in_rows(part, 0);
  }

  CAR_DEVICE void push(int slot) {
    team_.each_part(row(slot), [&](const Part& part) {
      const uint32_t own = offset(slot, part) + link_.rank() * Lamport::kSenderBytes;
      Lamport(link_).broadcast(own, part, part.load(p_.x), true);
    });
  }

  Link link_;
};

class Start : public PairChannel {
 public:
  using PairChannel::PairChannel;

  CAR_DEVICE void run() {
    const State state = read_state();
    const bool first = ptx::block() == 0, sends = !state.pending && p_.pair.lamport_bytes != 0;
    ptx::store_if<4>(first && ptx::thread() == 0, own(p_.ticket),
                     {{sends ? state.ticket : kNoMessage}});
    if (!sends) return;
    open(p_.pair);
    CAR_NO_UNROLL
    for (int slot = team_.index(); slot < p_.rows; slot += team_.count()) push(slot);
    ptx::sync_block();
    if (ptx::thread() != 0) return;
    const uint32_t share = p_.pair.epoch_share + (first ? p_.pair.epoch_remainder : 0);
    ptx::atomic_add(&control()->starts, share);
  }
};

class Finish : public PairChannel {
 public:
  using PairChannel::PairChannel;

  CAR_DEVICE void begin() {
    const uint32_t ticket = ptx::load_part_if(true, own(p_.ticket), 0);
    const State state = read_state();
    sent_ = state.pending && ticket == state.ticket;
    open(sent_ ? p_.pair : p_.peers);
  }

  CAR_DEVICE void before(int slot) {
    if (CAR_UNLIKELY(!sent_)) push(slot);
  }

  CAR_DEVICE Words sum(int slot, const Part& part) {
    return Lamport(link_).sum(offset(slot, part), part);
  }

  CAR_DEVICE void release(int slot) {
    team_.each_part(row(slot),
                    [&](const Part& part) { Lamport(link_).clear_all(offset(slot, part), part); });
  }

  CAR_DEVICE void end() { link_.close(); }
  CAR_DEVICE bool failed() const { return link_.failed(); }
  CAR_DEVICE bool rank_has_failed() const { return link_.rank_has_failed(); }

 private:
  bool sent_ = false;
};

}  // namespace car
