// The norms of arrays whose columns the ranks share out. Only sums of squares cross the link.
//
// A slot is one row of one array, and a warp takes it. It is one-shot with a word for a row:
//   1. Push this rank's sum of squares to every rank, a visit ahead.
//   2. Poll for all W, add them in rank order, and clear them.
//   3. Read the row again, from the cache, and normalise it.
#pragma once

#include "device/transport/lamport.cuh"

namespace car {

class ShardedRow {
 public:
  CAR_DEVICE ShardedRow(const LeafParams& p, int slot)
      : p_(p),
        leaf_(p.leaves[(p.first_row + slot) % p.leaf_count]),
        row_((p.first_row + slot) / p.leaf_count) {}

  CAR_DEVICE uint32_t squares() const {
    float total = 0.0f;
    each_part([&](const Part& part) {
      const Floats v = unpack_all(part.load(rows(leaf_.x)));
      CAR_UNROLL
      for (int i = 0; i < K * N; ++i) {
        total = ptx::multiply_add(v[i / N][i % N], v[i / N][i % N], total);
      }
    });
    return across_lanes<Sum>(bits_as<uint32_t>(total));
  }

  // `all_squares()` waits for the other ranks, once the first loads are on their way.
  template <class AllSquares>
  CAR_DEVICE void normalise(AllSquares all_squares) const {
    float factor = 0.0f;
    each_part([&](const Part& part) {
      const Words x = part.load(rows(leaf_.x));
      Operand<kSpec.weight> weight;
      const uint64_t weight_bytes = leaf_.columns * (weight.kWider ? 4 : kElementBytes);
      if (leaf_.weight) weight.load({leaf_.weight, weight_bytes}, part.in_row(0));
      if (part.first == lane()) {
        const float columns = float(leaf_.columns) * float(kWorld);
        factor = ptx::inverse_root(ptx::add(ptx::divide(all_squares(), columns), p_.eps));
      }
      CAR_UNROLL
      for (int k = 0; k < K; ++k) {
        Values y = scaled(unpack(x[k]), factor);
        if (has(kSpec.weight) && leaf_.weight) {
          const Values gain = weight.values(k);
          if (kSpec.round_before_weight) y = rounded(y);
          CAR_UNROLL
          for (int i = 0; i < N; ++i) {
            y[i] = ptx::multiply(y[i], ptx::add(p_.weight_offset, gain[i]));
          }
        }
        part.store(rows(leaf_.out), k, pack(y));
      }
    });
  }

 private:
  CAR_DEVICE Tensor rows(char* data) const {
    return {data, uint64_t(p_.leaf_rows) * leaf_.columns * kElementBytes};
  }

  template <class Visit>
  CAR_DEVICE void each_part(Visit visit) const {
    Part part{row_, int(leaf_.columns), leaf_.columns, lane()};
    CAR_NO_UNROLL
    for (; int((part.first - lane()) * N) < part.columns; part.first += K * kWarp) visit(part);
  }

  const LeafParams& p_;
  const Leaf& leaf_;
  const uint32_t row_;
};

CAR_DEVICE void sharded_norm(const LeafParams& p) {
  Link link(p);
  const Lamport lamport(link);
  ptx::wait_for_earlier_kernels();
  if (p.next_is_ours) ptx::let_next_kernel_start();

  auto offset = [&](int slot, uint32_t sender) { return (slot * kWorld + sender) * kWordBytes; };
  // A lane deals with every 32nd rank.
  auto all_squares = [&](int slot) {
    uint32_t total = 0;
    CAR_NO_UNROLL
    for (uint32_t first = 0; first < kWorld; first += kWarp) {
      const bool active = first + lane() < kWorld;
      const uint32_t peer = active ? first + lane() : 0;
      char* from = lamport.inbox(offset(slot, peer));
      Word theirs{};
      link.wait([&] { return is_missing(theirs = ptx::load_relaxed_if(active, from)); },
                [&] { return peer; });
      lamport.clear_if(active, from);
      for (uint32_t i = 0; i < smaller(kWarp, kWorld - first); ++i) {
        total = Sum::of(total, ptx::from_lane(theirs[0], i));
      }
    }
    return bits_as<float>(link.failed() ? kEmpty : total);
  };

  const int warps = ptx::blocks() * (kThreads / kWarp);
  const int first = (ptx::block() * kThreads + ptx::thread()) / kWarp;
  CAR_NO_UNROLL
  for (int slot = first - warps; slot < p.rows; slot += warps) {
    const int next = slot + warps;
    const auto start = link.load_start();
    const uint32_t squares = next < p.rows ? ShardedRow(p, next).squares() : 0;
    link.open(start);
    for (uint32_t peer = lane(); peer < kWorld; peer += kWarp) {
      lamport.send_if(next < p.rows, lamport.at(peer, offset(next, link.rank())),
                      sealed({{squares}}));
    }
    if (slot >= 0) ShardedRow(p, slot).normalise([&] { return all_squares(slot); });
  }
  link.close();
}

}  // namespace car
