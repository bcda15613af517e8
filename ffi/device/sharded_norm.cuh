// The norms of arrays whose columns the ranks share out. Only sums of squares cross the link.
//
// A slot is one row of one array, and a warp takes it. It is one-shot with a word for a row:
//   1. Push this rank's sum of squares to every rank, a visit ahead.
//   2. Poll for all W, add them in rank order, and clear them.
//   3. Read the row again, from the cache, and normalise it.
#pragma once

#include "device/transport/lamport.cuh"

namespace car {

template <class C>
class ShardedRow {
  using T = typename C::T;

 public:
  CAR_DEVICE ShardedRow(const LeafParams& p, int slot)
      : p_(p),
        leaf_(p.leaves[(p.first_row + slot) % p.leaf_count]),
        row_((p.first_row + slot) / p.leaf_count) {}

  CAR_DEVICE uint32_t squares() const {
    float total = 0.0f;
    each_part([&](const Part<C>& part) {
      const typename C::Floats v = unpack_all<C>(part.load(rows(leaf_.x)));
      CAR_UNROLL
      for (int i = 0; i < C::K * C::N; ++i) {
        total = ptx::multiply_add(v[i / C::N][i % C::N], v[i / C::N][i % C::N], total);
      }
    });
    return across_lanes<Sum>(bits_as<uint32_t>(total));
  }

  // `all_squares()` waits for the other ranks, once the first loads are on their way.
  template <class AllSquares>
  CAR_DEVICE void normalise(AllSquares all_squares) const {
    float factor = 0.0f;
    each_part([&](const Part<C>& part) {
      const typename C::Words x = part.load(rows(leaf_.x));
      Parameter<C> weight;
      const uint64_t weight_bytes = leaf_.columns * (p_.float_weight ? 4 : sizeof(T));
      weight.load({leaf_.weight, weight_bytes}, p_.float_weight, part.in_row(0));
      if (part.first == lane()) {
        const float columns = float(leaf_.columns) * float(p_.peers.world);
        factor = ptx::inverse_root(ptx::add(ptx::divide(all_squares(), columns), p_.options.eps));
      }
      CAR_UNROLL
      for (int k = 0; k < C::K; ++k) {
        Values<T> y = scaled(unpack<T>(x[k]), factor);
        if (leaf_.weight) {
          const Values<T> gain = weight.values(k, p_.float_weight);
          if (p_.options.round_before_weight) y = rounded<T>(y);
          CAR_UNROLL
          for (int i = 0; i < C::N; ++i) {
            y[i] = ptx::multiply(y[i], ptx::add(p_.options.weight_offset, gain[i]));
          }
        }
        part.store(rows(leaf_.out), k, pack<T>(y));
      }
    });
  }

 private:
  CAR_DEVICE Tensor rows(char* data) const {
    return {data, uint64_t(p_.leaf_rows) * leaf_.columns * sizeof(T)};
  }

  template <class Visit>
  CAR_DEVICE void each_part(Visit visit) const {
    Part<C> part{row_, int(leaf_.columns), leaf_.columns, lane()};
    CAR_NO_UNROLL
    for (; int((part.first - lane()) * C::N) < part.columns; part.first += C::K * kWarp)
      visit(part);
  }

  const LeafParams& p_;
  const Leaf& leaf_;
  const uint32_t row_;
};

template <class C, int kThreads, int kResident>
CAR_KERNEL(kThreads, kResident / kThreads)
void sharded_norm_kernel(const CAR_CONSTANT LeafParams p) {
  Link<C> link(p);
  const Lamport<C> lamport(link);
  ptx::wait_for_earlier_kernels();
  if (p.next_is_ours) ptx::let_next_kernel_start();

  // Lane r deals with rank r.
  const bool active = lane() < link.world();
  const uint32_t peer = active ? lane() : 0;
  auto offset = [&](int slot, uint32_t sender) {
    return (slot * link.world() + sender) * kWordBytes;
  };
  auto all_squares = [&](int slot) {
    char* from = lamport.inbox(offset(slot, peer));
    Word theirs{};
    link.wait([&] { return is_missing(theirs = ptx::load_relaxed_if(active, from)); },
              [&] { return peer; });
    lamport.clear_if(active, from);
    uint32_t total = 0;
    CAR_NO_UNROLL
    for (uint32_t rank = 0; rank < link.world(); ++rank) {
      total = Sum::of(total, ptx::from_lane(theirs[0], rank));
    }
    return bits_as<float>(link.failed() ? kEmpty : total);
  };

  const int warps = ptx::blocks() * (ptx::threads() / kWarp);
  const int first = (ptx::block() * ptx::threads() + ptx::thread()) / kWarp;
  CAR_NO_UNROLL
  for (int slot = first - warps; slot < p.rows; slot += warps) {
    const int next = slot + warps;
    const auto start = link.load_start();
    const uint32_t squares = next < p.rows ? ShardedRow<C>(p, next).squares() : 0;
    link.open(start);
    lamport.send_if(active && next < p.rows, lamport.at(peer, offset(next, link.rank())),
                    sealed({{squares}}));
    if (slot >= 0) ShardedRow<C>(p, slot).normalise([&] { return all_squares(slot); });
  }
  link.close();
}

}  // namespace car
