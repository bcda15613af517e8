// One-shot in two kernels, between which any others may run, and other calls too.
//   Start:  unless a message is pending on the pair's channel, push each row to every rank there.
//           The ticket names that message, or none.
//   Finish: if the ticket names the pending message, poll for it, add and clear. If not, run a
//   whole
//           one-shot on the usual channel.
// So every order of starts and finishes gives the right sums, and ranks that share one decide
// alike.
#pragma once

#include "device/exchange/hooks.cuh"
#include "device/transport/lamport.cuh"

namespace car {

template <class C>
class PairChannel : public Hooks<C> {
 public:
  CAR_DEVICE PairChannel(const Params& p, const Team<C>& team) : Hooks<C>(p, team), link_(p) {}

 protected:
  using Hooks<C>::p_, Hooks<C>::team_;
  using Transport = Lamport<Paired<C>>;
  static constexpr uint32_t kNoMessage = 0;

  // Neither count reaches its next epoch before all of this kernel's blocks have read it.
  struct State {
    uint32_t ticket;  // of the message that is pending, or else of the next
    bool pending;
  };

  CAR_DEVICE Control* control() const { return control_of(p_.pair, own_rank(p_.pair)); }

  CAR_DEVICE State state() const {
    const uint64_t finishes = ptx::load_relaxed(&control()->counter) >> kEpochShift;
    const uint64_t starts = ptx::load_relaxed(&control()->starts) >> kEpochShift;
    return {uint32_t(finishes) << 1 | 1, starts != finishes};
  }

  CAR_DEVICE void open(const Peers& channel) {
    link_.use(channel);
    link_.open(link_.load_start());
  }

  CAR_DEVICE static Part<Paired<C>> paired(const Part<C>& part) {
    return {part.row, part.columns, part.pitch, part.first, part.narrow_lanes};
  }

  CAR_DEVICE uint32_t offset(int slot, const Part<C>& part) {
    return slot * link_.world() * p_.peers.row_bytes + Transport(link_).in_rows(paired(part), 0);
  }

  CAR_DEVICE void push(int slot) {
    team_.each_part(this->row(slot), [&](const Part<C>& part) {
      const uint32_t own = offset(slot, part) + link_.rank() * Transport::kSenderBytes;
      Transport(link_).broadcast(own, paired(part), part.load(p_.x), true);
    });
  }

  Link<Paired<C>> link_;
};

template <class C>
class Start : public PairChannel<C> {
  using PairChannel<C>::p_, PairChannel<C>::team_;

 public:
  using PairChannel<C>::PairChannel;

  CAR_DEVICE void run() {
    const auto state = this->state();
    const bool first = ptx::block() == 0, sends = !state.pending && p_.pair.lamport_bytes != 0;
    ptx::store_if<4>(first && ptx::thread() == 0, own(p_.ticket),
                     {{sends ? state.ticket : this->kNoMessage}});
    if (!sends) return;
    this->open(p_.pair);
    CAR_NO_UNROLL
    for (int slot = team_.index(); slot < p_.rows; slot += team_.count()) this->push(slot);
    ptx::sync_block();
    if (ptx::thread() != 0) return;
    const uint32_t share = p_.pair.epoch_share + (first ? p_.pair.epoch_remainder : 0);
    ptx::atomic_add(&this->control()->starts, share);
  }
};

template <class C>
class Finish : public PairChannel<C> {
  using PairChannel<C>::p_, PairChannel<C>::team_, PairChannel<C>::link_;
  using typename PairChannel<C>::Transport;

 public:
  using PairChannel<C>::PairChannel;

  CAR_DEVICE void begin() {
    const uint32_t ticket = ptx::load_part_if(true, own(p_.ticket), 0);
    const auto state = this->state();
    sent_ = state.pending && ticket == state.ticket;
    this->open(sent_ ? p_.pair : p_.peers);
  }

  CAR_DEVICE void before(int slot) {
    if (CAR_UNLIKELY(!sent_)) this->push(slot);
  }

  CAR_DEVICE typename C::Words sum(int slot, const Part<C>& part) {
    return Transport(link_).sum(this->offset(slot, part), this->paired(part));
  }

  CAR_DEVICE void release(int slot) {
    team_.each_part(this->row(slot), [&](const Part<C>& part) {
      Transport(link_).clear_all(this->offset(slot, part), this->paired(part));
    });
  }

  CAR_DEVICE void end() { link_.close(); }

 private:
  bool sent_ = false;
};

template <class C, int kThreads>
CAR_KERNEL(kThreads, 1)
void start_kernel(const CAR_CONSTANT Params p) {
  const Team<C> team(p);
  ptx::wait_for_earlier_kernels();
  if (p.next_is_ours) ptx::let_next_kernel_start();
  Start<C>(p, team).run();
}

}  // namespace car
