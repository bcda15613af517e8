// Float32 totals of each column over a call's rows, with no atomics, so that they repeat exactly.
//   1. A team adds its rows in order, in shared memory. No two threads share a word of that.
//   2. It leaves its totals in `scratch`, where the next piece of the call takes them up.
//   3. A second kernel adds the teams' totals, in an order that depends on their number alone.
#pragma once

#include "device/team.cuh"

namespace car {

using Quad = Array<float, 4>;

// Where a team's total of a column is in `scratch`.
CAR_DEVICE char* team_total(const Params& p, uint32_t which, uint32_t team, uint32_t column) {
  return own(p.scratch) + (uint64_t(which * p.backward.teams + team) * p.columns + column) * 4;
}

template <class C>
class Totals {
  static constexpr int kQuads = C::N / 4;  // in a vector

 public:
  CAR_DEVICE Totals(const Params& p, const Team<C>& team) : p_(p), team_(team) {}

  CAR_DEVICE void resume() const {
    each([&](Held& held, char* stored, bool valid) {
      held.values = bits_as<Quad>(ptx::load_if(valid && p_.first_row != 0, stored));
    });
  }

  CAR_DEVICE void add(int which, int k, const Values<typename C::T>& v) const {
    CAR_UNROLL
    for (int i = 0; i < kQuads; ++i) {
      accumulate(at(which, k * kQuads + i).values, bits_as<Array<Quad, kQuads>>(v)[i]);
    }
  }

  CAR_DEVICE void store() const {
    each([&](Held& held, char* stored, bool valid) {
      ptx::store_if<kWordBytes>(valid, stored, bits_as<Word>(held.values));
    });
  }

 private:
  struct alignas(kWordBytes) Held {
    Quad values;
  };

  CAR_DEVICE Held& at(int which, int quad) const {
    Held* first = reinterpret_cast<Held*>(ptx::dynamic_block_memory()) + ptx::thread();
    return first[(which * C::K * kQuads + quad) * ptx::threads()];
  }

  template <class Visit>
  CAR_DEVICE void each(Visit visit) const {
    const Part<C> part = team_.first_part(0);
    CAR_NO_UNROLL
    for (int which = 0; which < p_.backward.totals(); ++which) {
      CAR_UNROLL
      for (int i = 0; i < C::K * kQuads; ++i) {
        const uint32_t column = part.column(i / kQuads) + i % kQuads * 4;
        visit(at(which, i), team_total(p_, which, team_.index(), column), part.valid(i / kQuads));
      }
    }
  }

  const Params& p_;
  const Team<C>& team_;
};

// A block takes kTotalsColumns of one total. Each few lanes add every so many teams' totals.
template <int kThreads>
CAR_KERNEL(kThreads, 1)
void add_totals_kernel(const CAR_CONSTANT Params p) {
  constexpr uint32_t kLanes = kTotalsColumns / 4, kWarps = kThreads / kWarp, kInFlight = 8;
  auto& by_warp = ptx::block_memory<Array<Array<Quad, kLanes>, kWarps>>();
  ptx::wait_for_earlier_kernels();
  if (p.next_is_ours) ptx::let_next_kernel_start();

  const uint32_t blocks = ceil_div(p.columns, kTotalsColumns), which = ptx::block() / blocks;
  const uint32_t column = ptx::block() % blocks * kTotalsColumns + ptx::thread() % kLanes * 4;
  const bool valid = int(column) < p.columns;
  Quad total{};
  CAR_NO_UNROLL
  for (uint32_t first = 0; first < p.backward.teams; first += kInFlight * kThreads / kLanes) {
    Array<Word, kInFlight> words;
    CAR_UNROLL
    for (uint32_t i = 0; i < kInFlight; ++i) {
      const uint32_t team = first + (i * kThreads + ptx::thread()) / kLanes;
      words[i] = ptx::load_if(valid && team < p.backward.teams, team_total(p, which, team, column));
    }
    CAR_UNROLL
    for (uint32_t i = 0; i < kInFlight; ++i) accumulate(total, bits_as<Quad>(words[i]));
  }
  CAR_UNROLL
  for (uint32_t distance = kLanes; distance < kWarp; distance *= 2) {
    Word theirs = bits_as<Word>(total);
    CAR_UNROLL
    for (int i = 0; i < 4; ++i) theirs[i] = ptx::from_partner(theirs[i], distance);
    accumulate(total, bits_as<Quad>(theirs));
  }
  if (lane() < kLanes) by_warp[ptx::thread() / kWarp][lane()] = total;
  ptx::sync_block();
  if (ptx::thread() >= kLanes) return;
  CAR_UNROLL
  for (uint32_t warp = 1; warp < kWarps; ++warp) accumulate(total, by_warp[warp][lane()]);
  const bool is_weight = which == 0 && p.backward.out_weight.data;
  char* to = own(is_weight ? p.backward.out_weight : p.backward.out_bias);
  ptx::store_if<kWordBytes>(valid, to + column * 4, bits_as<Word>(total));
}

}  // namespace car
