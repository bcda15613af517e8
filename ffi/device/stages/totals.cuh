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
  return own(p.scratch) + (uint64_t(which * p.totals.teams + team) * kSpec.columns + column) * 4;
}

class Totals {
  static constexpr int kQuads = N / 4;  // in a vector

 public:
  CAR_DEVICE Totals(const Params& p, const Team& team) : p_(p), team_(team) {}

  CAR_DEVICE void resume() const {
    each([&](Held& held, char* stored, bool valid) {
      held.values = bits_as<Quad>(ptx::load_if(valid && p_.first_row != 0, stored));
    });
  }

  CAR_DEVICE void add(int which, int k, const Values& v) const {
    CAR_UNROLL
    for (int i = 0; i < kQuads; ++i) {
      accumulate(at(which, k * kQuads + i).values, bits_as<Quad>(float_word(v, i)));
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
    return first[(kSpec.depth * K + which * K * kQuads + quad) * kThreads];
  }

  template <class Visit>
  CAR_DEVICE void each(Visit visit) const {
    const Part part = team_.first_part(0);
    CAR_NO_UNROLL
    for (int which = 0; which < kSpec.totals; ++which) {
      CAR_UNROLL
      for (int i = 0; i < K * kQuads; ++i) {
        const uint32_t column = part.column(i / kQuads) + i % kQuads * 4;
        visit(at(which, i), team_total(p_, which, team_.index(), column), part.valid(i / kQuads));
      }
    }
  }

  const Params& p_;
  const Team& team_;
};

}  // namespace car
