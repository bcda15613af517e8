// The backward pass of one row's norm. With z its input, dy its cotangent and h columns:
//   r = 1 / sqrt(sum(z z) / h + eps),   t = dy (offset + weight),
//   dz = r (t - z r r sum(t z) / h) + the residual's cotangent.
// The weight's gradient is the total of dy z r over the rows, and the bias's that of dz.
#pragma once

#include "device/stages/totals.cuh"

namespace car {

class NormBackward {
 public:
  CAR_DEVICE NormBackward(const Params& p, Team& team, const Totals& totals, uint32_t row)
      : p_(p), team_(team), totals_(totals), part_(team.first_part(row)) {}

  CAR_DEVICE const Part& part() const { return part_; }

  CAR_DEVICE void prefetch() {
    input_.load(p_.norm_input, part_);
    if constexpr (kEarlyResidual) residual_.load(p_.residual, part_);
  }

  // `meanwhile()` runs at a moment when the team would otherwise be idle.
  template <class Meanwhile>
  CAR_DEVICE void run(Words dy, Meanwhile meanwhile) {
    const uint32_t eps =
        kSpec.eps_operand ? ptx::load_part_if(true, own(p_.eps_operand), 0) : bits(p_.eps);
    Segments<Sum> squares, products;
    CAR_UNROLL
    for (int k = 0; k < K; ++k) {
      const Values z = input_.values(k);
      squares.include(k, bits(dot(z, z)));
      products.include(k, bits(dot(weighted(dy[k], k), z)));
    }
    if constexpr (!kEarlyResidual && !kReloads) residual_.load(p_.residual, part_);
    const auto sums = team_.reduce_each<Sum, 2>({{squares, products}}, meanwhile);
    // Otherwise their unpacked values wait through the reduction, in twice the registers.
    pin(dy);
    input_.pin();
    const float r =
        ptx::inverse_root(ptx::multiply_add(sums[0], kInverseColumns, bits_as<float>(eps)));
    const float along = ptx::multiply(ptx::multiply(sums[1], kInverseColumns), r);

    auto finish = [&](int k, Word cotangent, const Values& z, Values dz) {
      const Values unit = scaled(z, r);
      if constexpr (kSpec.weight_total) totals_.add(0, k, times(unpack(cotangent), unit));
      const Values t = weighted(cotangent, k);
      CAR_UNROLL
      for (int i = 0; i < N; ++i) {
        dz[i] = ptx::multiply_add(r, ptx::multiply_add(-unit[i], along, t[i]), dz[i]);
      }
      if constexpr (kSpec.totals > kSpec.weight_total) totals_.add(kSpec.totals - 1, k, dz);
      store(k, dz);
    };
    if constexpr (kReloads) {
      CAR_NO_UNROLL
      for (int k = 0; k < K; ++k) {
        finish(k, ptx::load_if(part_.valid(k), part_.at(p_.x, k)),
               input_.load_one(p_.norm_input, part_, k),
               has(kSpec.residual) ? residual_.load_one(p_.residual, part_, k) : Values{});
      }
    } else {
      CAR_UNROLL
      for (int k = 0; k < K; ++k) finish(k, dy[k], input_.values(k), residual_.values(k));
    }
  }

 private:
  // The largest blocks, which only a local call has, have no registers for a row of float32. They
  // read it again from the cache, a vector at a time.
  static constexpr bool kReloads = kSpec.out_residual == Stored::kWider && kThreads > 512;
  static constexpr bool kEarlyResidual = kSpec.out_residual != Stored::kWider;

  CAR_DEVICE static uint32_t bits(float v) { return bits_as<uint32_t>(v); }

  CAR_DEVICE static float dot(const Values& a, const Values& b) {
    float total = 0.0f;
    CAR_UNROLL
    for (int i = 0; i < N; ++i) total = ptx::multiply_add(a[i], b[i], total);
    return total;
  }

  CAR_DEVICE static Values times(Values a, const Values& b) {
    CAR_UNROLL
    for (int i = 0; i < N; ++i) a[i] = ptx::multiply(a[i], b[i]);
    return a;
  }

  // The weight is read at each use, from the nearest cache, which leaves registers for rows.
  CAR_DEVICE Values weighted(Word dy, int k) const {
    if constexpr (!has(kSpec.weight)) return unpack(dy);
    Values gain = Operand<kSpec.weight>::load_one(p_.weight, part_.in_row(0), k);
    CAR_UNROLL
    for (int i = 0; i < N; ++i) gain[i] = ptx::add(p_.weight_offset, gain[i]);
    return times(unpack(dy), gain);
  }

  CAR_DEVICE void store(int k, const Values& dz) const {
    if constexpr (kSpec.out_residual == Stored::kWider)
      return part_.store_floats(p_.out_residual, k, dz);
    // The next matmul reads it at once, so it stays in the cache.
    ptx::store_if<kWordBytes>(part_.valid(k), part_.at(p_.out_residual, k), pack(dz));
  }

  const Params& p_;
  Team& team_;
  const Totals& totals_;
  const Part part_;
  Operand<kSpec.out_residual, kStreams> input_;
  Operand<kSpec.residual, kStreams> residual_;
};

}  // namespace car
