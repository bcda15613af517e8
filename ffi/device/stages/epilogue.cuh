// From a row's rounded sum to its results: bias, first norm, residual, norm, quantiser.
#pragma once

#include "device/stages/quantize.cuh"
#include "device/stages/stash.cuh"

namespace car {

// One row's epilogue. Making it starts the loads that need not wait for the exchange.
template <class C>
class Epilogue {
  using T = typename C::T;
  using Floats = typename C::Floats;
  using Squares = Segments<C, Sum>;
  // With more vectors, holding every operand through the exchange would spill registers.
  static constexpr bool kLoadsAllEarly = C::K == 1;

 public:
  CAR_DEVICE Epilogue(const Params& p, Team<C>& team, uint32_t row, uint32_t residual_row)
      : p_(p), team_(team), row_(row), residual_row_(residual_row), stash_(p) {}

  CAR_DEVICE void prefetch() {
    const Part<C> part = team_.first_part(row_), kept = part.in_row(residual_row_);
    if constexpr (!C::kGeneral) residual_.load_start(p_.residual, p_.float_residual, kept);
    if constexpr (kLoadsAllEarly) {
      residual_.load_rest(p_.residual, p_.float_residual, kept);
      load_weight(part);
    }
    scale_ = ptx::load_part_if(p_.scale.data, own(p_.scale), bits_as<uint32_t>(1.0f));
  }

  // `sum_of(part)` gives the sum over ranks, rounded to T. `meanwhile()` runs once all parts have
  // been asked for, at a moment when the team would otherwise be idle.
  template <class SumOf, class Meanwhile>
  CAR_DEVICE void run(SumOf sum_of, Meanwhile meanwhile) {
    const bool sandwich = kHas<C, kSecondNorm> && p_.pre_weight.data;
    Squares squares;
    team_.each_part(row_, [&](const Part<C>& part) {
      const typename C::Words sum = sum_of(part);
      if (!p_.options.norm) {
        CAR_UNROLL
        for (int k = 0; k < C::K; ++k) part.store(p_.out_residual, k, sum[k]);
        return;
      }
      if constexpr (kHas<C, kBias | kSecondNorm | kFloatOperands>) {
        Floats s = with_bias(part, sum);
        keep(part, sandwich ? s : with_residual(part, s), squares);
      } else {
        keep(part, with_packed_residual(part, sum), squares);
      }
    });
    if (!p_.options.norm) return meanwhile();

    if (sandwich) {
      const float factor = inverse_rms(squares, [] {});
      squares = {};
      team_.each_part(row_, [&](const Part<C>& part) {
        Operand<C> weight;
        weight.load(p_.pre_weight, p_.float_pre_weight, part.in_row(0));
        Floats s = stash_.get(part);
        CAR_UNROLL
        for (int k = 0; k < C::K; ++k) {
          s[k] = rounded<T>(normalized(s[k], factor, true, weight.values(k, p_.float_pre_weight)));
        }
        keep(part, with_residual(part, s), squares);
      });
    }
    if constexpr (!kLoadsAllEarly && !C::kGeneral) load_weight(team_.first_part(row_));
    float gain = 0.0f;
    const float factor = inverse_rms(squares, [&] {
      meanwhile();
      if (p_.options.quant != Quant::kNone) gain = ptx::reciprocal(bits_as<float>(scale_));
    });
    finish(factor, gain);
  }

  // The residual of a row that only pads this rank's share.
  CAR_DEVICE void zero_residual() {
    team_.each_part(row_, [&](const Part<C>& part) {
      CAR_UNROLL
      for (int k = 0; k < C::K; ++k) store_residual(part, k, {});
    });
  }

 private:
  CAR_DEVICE void load_weight(const Part<C>& part) {
    weight_.load(p_.weight, p_.float_weight, part.in_row(0));
  }

  CAR_DEVICE Floats with_bias(const Part<C>& part, const typename C::Words& sum) const {
    Floats s;
    CAR_UNROLL
    for (int k = 0; k < C::K; ++k) s[k] = unpack<T>(sum[k]);
    if (kHas<C, kBias> && p_.bias.data) {
      Operand<C> bias;
      bias.load(p_.bias, p_.float_bias, part.in_row(0));
      CAR_UNROLL
      for (int k = 0; k < C::K; ++k) {
        accumulate(s[k], bias.values(k, p_.float_bias));
        s[k] = rounded<T>(s[k]);
      }
    }
    return s;
  }

  // Rounds `z` to the residual's dtype, stores it and returns it.
  CAR_DEVICE Values<T> store_residual(const Part<C>& part, int k, const Values<T>& z) const {
    const Part<C> kept = part.in_row(residual_row_);
    if (Operand<C>::wider(p_.float_residual)) {
      kept.store_floats(p_.out_residual, k, z);
      return z;
    }
    const Word word = pack<T>(z);
    kept.store(p_.out_residual, k, word);
    return unpack<T>(word);
  }

  CAR_DEVICE Floats with_residual(const Part<C>& part, Floats s) {
    const Part<C> kept = part.in_row(residual_row_);
    if constexpr (C::kGeneral) residual_.load_start(p_.residual, p_.float_residual, kept);
    if constexpr (!kLoadsAllEarly) residual_.load_rest(p_.residual, p_.float_residual, kept);
    CAR_UNROLL
    for (int k = 0; k < C::K; ++k) {
      accumulate(s[k], residual_.values(k, p_.float_residual));
      s[k] = store_residual(part, k, s[k]);
    }
    return s;
  }

  // The same in a third of the instructions, where the sum and the residual both have T.
  CAR_DEVICE Floats with_packed_residual(const Part<C>& part, const typename C::Words& sum) const {
    const typename C::Words words = rounded_sum<C>(sum, residual_.words());
    Floats z;
    CAR_UNROLL
    for (int k = 0; k < C::K; ++k) {
      part.in_row(residual_row_).store(p_.out_residual, k, words[k]);
      z[k] = unpack<T>(words[k]);
    }
    return z;
  }

  CAR_DEVICE void keep(const Part<C>& part, const Floats& v, Squares& squares) {
    stash_.put(part, v);
    CAR_UNROLL
    for (int k = 0; k < C::K; ++k) {
      float total = 0.0f;
      CAR_UNROLL
      for (int i = 0; i < C::N; ++i) total = ptx::multiply_add(v[k][i], v[k][i], total);
      squares.include(k, bits_as<uint32_t>(total));
    }
  }

  template <class Meanwhile>
  CAR_DEVICE float inverse_rms(const Squares& squares, Meanwhile meanwhile) {
    // This load travels during the reduction.
    const bool given = kHas<C, kEpsOperand> && p_.eps.data;
    uint32_t loaded = 0;
    if constexpr (kHas<C, kEpsOperand>) loaded = ptx::load_part_if(given, own(p_.eps), 0);
    const float total = team_.reduce(squares, meanwhile);
    const float eps = given ? bits_as<float>(loaded) : p_.options.eps;
    return ptx::inverse_root(ptx::multiply_add(total, p_.inverse_columns, eps));
  }

  CAR_DEVICE Values<T> normalized(Values<T> v, float factor, bool weighted,
                                  const Values<T>& g) const {
    v = scaled(v, factor);
    if (weighted) {
      if (p_.options.round_before_weight) v = rounded<T>(v);
      CAR_UNROLL
      for (int i = 0; i < C::N; ++i)
        v[i] = ptx::multiply(v[i], ptx::add(p_.options.weight_offset, g[i]));
    }
    return v;
  }

  // Rounds `y` to the norm's dtype, stores it and returns it.
  CAR_DEVICE Values<T> store_norm(const Part<C>& part, int k, const Values<T>& y) const {
    if (kHas<C, kWideNorm> && sizeof(T) == 2 && p_.full_options.wide_norm) {
      part.store_floats(p_.out_norm, k, y);
      return y;
    }
    const Word word = pack<T>(y);
    part.store(p_.out_norm, k, word);
    return unpack<T>(word);
  }

  CAR_DEVICE void finish(float factor, float gain) {
    const bool spans_warps = kHas<C, kDynamicScales> && p_.scale_scope != ScaleScope::kLanes;
    Segments<C, Largest> magnitudes;
    team_.each_part(row_, [&](const Part<C>& part) {
      if constexpr (C::kGeneral) load_weight(part);
      Floats y = stash_.get(part);
      CAR_UNROLL
      for (int k = 0; k < C::K; ++k) {
        const Values<T> g = weight_.values(k, p_.float_weight);
        y[k] = store_norm(part, k, normalized(y[k], factor, p_.weight.data, g));
      }
      if (spans_warps) {
        stash_.put(part, y);
        CAR_UNROLL
        for (int k = 0; k < C::K; ++k) magnitudes.include(k, largest_magnitude(y[k]));
      } else if (p_.options.quant != Quant::kNone) {
        quantize_in_warp(p_, part, y, gain);
      }
    });
    if (!spans_warps) return;
    if (C::kGeneral && p_.scale_scope == ScaleScope::kAny) {
      return quantize_any_blocks(p_, row_, stash_.row());
    }
    const uint32_t amax = bits_as<uint32_t>(team_.reduce(magnitudes, [] {}));
    team_.each_part(row_, [&](const Part<C>& part) {
      const Floats y = stash_.get(part);
      CAR_UNROLL
      for (int k = 0; k < C::K; ++k) store_dynamic_fp8(p_, part, k, y[k], amax);
    });
  }

  const Params& p_;
  Team<C>& team_;
  const uint32_t row_, residual_row_;
  Stash<C> stash_;
  Operand<C> residual_, weight_;
  uint32_t scale_ = 0;
};

}  // namespace car
