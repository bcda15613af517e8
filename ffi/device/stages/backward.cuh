// The backward pass of one row's norm. With z its input, dy its cotangent and h columns:
//   r = 1 / sqrt(sum(z z) / h + eps),   t = dy (offset + weight),
//   dz = r (t - z r r sum(t z) / h) + the residual's cotangent.
// The weight's gradient is the total of dy z r over the rows, and the bias's that of dz.
#pragma once

#include "device/stages/totals.cuh"

namespace car {

template <class C>
class NormBackward {
  using T = typename C::T;

 public:
  CAR_DEVICE NormBackward(const Params& p, Team<C>& team, const Totals<C>& totals, uint32_t row)
      : p_(p), team_(team), totals_(totals), part_(team.first_part(row)) {}

  CAR_DEVICE const Part<C>& part() const { return part_; }

  CAR_DEVICE void prefetch() {
    input_.load(p_.backward.input, p_.float_residual, part_);
    if constexpr (kEarlyResidual) residual_.load(p_.residual, p_.float_residual, part_);
  }

  // `meanwhile()` runs at a moment when the team would otherwise be idle.
  template <class Meanwhile>
  CAR_DEVICE void run(const typename C::Words& dy, Meanwhile meanwhile) {
    const uint32_t eps = ptx::load_part_if(p_.eps.data, own(p_.eps), bits(p_.options.eps));
    Segments<C, Sum> squares, products;
    CAR_UNROLL
    for (int k = 0; k < C::K; ++k) {
      const Values<T> z = input_.values(k, p_.float_residual);
      squares.include(part_, k, bits(dot(z, z)));
      products.include(part_, k, bits(dot(weighted(dy[k], k), z)));
    }
    if constexpr (!kEarlyResidual) residual_.load(p_.residual, p_.float_residual, part_);
    const auto sums = team_.template reduce_each<Sum, 2>({{squares, products}}, meanwhile);
    const float r =
        ptx::inverse_root(ptx::multiply_add(sums[0], p_.inverse_columns, bits_as<float>(eps)));
    const float along = ptx::multiply(ptx::multiply(sums[1], p_.inverse_columns), r);

    CAR_UNROLL
    for (int k = 0; k < C::K; ++k) {
      const Values<T> unit = scaled(input_.values(k, p_.float_residual), r);
      if (p_.backward.out_weight.data) totals_.add(0, k, times(unpack<T>(dy[k]), unit));
      const Values<T> t = weighted(dy[k], k);
      Values<T> dz = residual_.values(k, p_.float_residual);
      CAR_UNROLL
      for (int i = 0; i < C::N; ++i) {
        dz[i] = ptx::multiply_add(r, ptx::multiply_add(-unit[i], along, t[i]), dz[i]);
      }
      if (p_.backward.out_bias.data) totals_.add(p_.backward.totals() - 1, k, dz);
      store(k, dz);
    }
  }

 private:
  static constexpr bool kEarlyResidual = !Residual<C>::kMayBeWider;

  CAR_DEVICE static uint32_t bits(float v) { return bits_as<uint32_t>(v); }

  CAR_DEVICE static float dot(const Values<T>& a, const Values<T>& b) {
    float total = 0.0f;
    CAR_UNROLL
    for (int i = 0; i < C::N; ++i) total = ptx::multiply_add(a[i], b[i], total);
    return total;
  }

  CAR_DEVICE static Values<T> times(Values<T> a, const Values<T>& b) {
    CAR_UNROLL
    for (int i = 0; i < C::N; ++i) a[i] = ptx::multiply(a[i], b[i]);
    return a;
  }

  // The weight is read at each use, from the nearest cache, which leaves registers for rows.
  CAR_DEVICE Values<T> weighted(Word dy, int k) const {
    if (!p_.weight.data) return unpack<T>(dy);
    Values<T> gain = Parameter<C>::load_one(p_.weight, p_.float_weight, part_.in_row(0), k);
    CAR_UNROLL
    for (int i = 0; i < C::N; ++i) gain[i] = ptx::add(p_.options.weight_offset, gain[i]);
    return times(unpack<T>(dy), gain);
  }

  CAR_DEVICE void store(int k, const Values<T>& dz) const {
    if constexpr (Residual<C>::kMayBeWider) {
      if (p_.float_residual) return part_.store_floats(p_.out_residual, k, dz);
    }
    // The next product reads it at once, so it stays in the cache.
    ptx::store_if<kWordBytes>(part_.valid(k), part_.at(p_.out_residual, k), pack<T>(dz));
  }

  const Params& p_;
  Team<C>& team_;
  const Totals<C>& totals_;
  const Part<C> part_;
  Residual<C> input_, residual_;
};

}  // namespace car
