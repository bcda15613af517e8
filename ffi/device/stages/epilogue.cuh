// From a row's rounded sum to its results: bias, first norm, residual, norm, quantiser.
#pragma once

#include "device/stages/quantize.cuh"
#include "device/stages/stash.cuh"

namespace car {

// One row's epilogue. Making it starts the loads that need not wait for the exchange.
template <class C>
class Epilogue {
  using T = typename C::T;
  using Words = typename C::Words;
  using Floats = typename C::Floats;
  using Squares = Segments<C, Sum>;
  // An operand that is loaded early waits in registers, of which experts' rows or the rows of any
  // number of ranks leave too few. Without an exchange, more resident rows make better use of them.
  static constexpr bool kHasRoom = C::K == 2 && !kHas<C, kExpertSum | kExpertGather>;
  static constexpr bool kHasMoreRoom = kHasRoom && (C::kOneRow || !kHas<C, kFloatResidual>);
  static constexpr bool kEarlyAddends = C::K == 1 || (kHasRoom && (C::kOneRow || C::kWorld != 0));
  static constexpr bool kEarlyWeights =
      C::K == 1 || (kHasMoreRoom && (C::kNarrow || C::kWorld != 0));
  // A decode kernel's warps have nothing else to issue while the norm's partial sums travel.
  static constexpr bool kEarlyGains = C::K == 1 && !C::kNarrow;
  static constexpr bool kEarlyScale = C::kOneRow || !C::kIsFull;
  // Its address misses the constant cache, and a decode kernel's other loads should not wait.
  static constexpr bool kScaleApart = C::K == 1 && C::kOneRow && !C::kNarrow;
  static constexpr bool kOnlyLayerNorm = kHas<C, kCentred> && !kHas<C, kRare>;
  static constexpr bool kEarlyNormBias = kOnlyLayerNorm && C::K == 1;

 public:
  CAR_DEVICE Epilogue(const Params& p, Team<C>& team, uint32_t row, uint32_t residual_row)
      : p_(p), team_(team), row_(row), residual_row_(residual_row), stash_(p) {}

  CAR_DEVICE void prefetch() {
    const Part<C> part = team_.first_part(row_), kept = part.in_row(residual_row_);
    if constexpr (!C::kGeneral) residual_.load_start(p_.residual, p_.float_residual, kept);
    if constexpr (kEarlyAddends) {
      residual_.load_rest(p_.residual, p_.float_residual, kept);
      load_bias(part);
    }
    if constexpr (kEarlyWeights) {
      load_pre_weight(part);
      load_weight(part);
      load_eps();
    }
    if constexpr (kEarlyNormBias) load_norm_bias(part);
    if constexpr (kEarlyScale && !kScaleApart) load_scale();
  }

  // Any time between `prefetch` and `run`.
  CAR_DEVICE void prefetch_scale() {
    if constexpr (kScaleApart) load_scale();
  }

  // `sum_of(part)` gives the sum over ranks, rounded to T. `meanwhile()` runs once all parts have
  // been asked for, at a moment when the team would otherwise be idle.
  template <class SumOf, class Meanwhile>
  CAR_DEVICE void run(SumOf sum_of, Meanwhile meanwhile) {
    const bool sandwich =
        (kHas<C, kSecondNorm> && p_.pre_weight.data) || (kHas<C, kRare> && p_.rare.pre_norm);
    Squares squares;
    team_.each_part(row_, [&](const Part<C>& part) {
      const Words sum = sum_of(part);
      if (!p_.options.norm) {
        CAR_UNROLL
        for (int k = 0; k < C::K; ++k) part.store(p_.out_residual, k, sum[k]);
        return;
      }
      const Words s = with_bias(part, sum);
      keep(part, sandwich ? unpack_all<C>(s) : with_residual(part, s), squares);
    });
    if (!p_.options.norm) return meanwhile();

    // A late load travels during the reduction that comes before its use.
    constexpr bool kLate = !kEarlyWeights && !C::kGeneral;
    if constexpr (!kEarlyWeights) load_eps();
    if (sandwich) {
      if constexpr (kLate) load_pre_weight(team_.first_part(row_));
      const float factor = inverse_rms(
          team_.reduce(squares, [&] { prepare_gains(pre_weight_, p_.float_pre_weight); }));
      squares = {};
      team_.each_part(row_, [&](const Part<C>& part) {
        if constexpr (C::kGeneral) load_pre_weight(part);
        Floats s = stash_.get(part);
        CAR_UNROLL
        for (int k = 0; k < C::K; ++k) {
          s[k] = scaled(s[k], factor);
          if (kHas<C, kRare> && !p_.pre_weight.data) continue;
          s[k] = weighted(s[k], k, pre_weight_, p_.float_pre_weight);
        }
        keep(part, with_residual(part, pack_all<C>(s)), squares);
      });
    }
    if constexpr (kLate) load_weight(team_.first_part(row_));
    if constexpr (!kEarlyScale) load_scale();
    float gain = 0.0f;
    const float factor = last_factor(squares, [&] {
      meanwhile();
      prepare_gains(weight_, p_.float_weight);
      if (p_.options.quant != Quant::kNone) gain = ptx::reciprocal(bits_as<float>(scale_));
    });
    finish(factor, gain);
  }

  // The residual of a row that only pads this rank's share.
  CAR_DEVICE void zero_residual() {
    team_.each_part(row_, [&](const Part<C>& part) {
      const Part<C> kept = part.in_row(residual_row_);
      CAR_UNROLL
      for (int k = 0; k < C::K; ++k) {
        if constexpr (Residual<C>::kMayBeWider) {
          if (p_.float_residual) {
            kept.store_floats(p_.out_residual, k, {});
            continue;
          }
        }
        kept.store(p_.out_residual, k, {});
      }
    });
  }

 private:
  CAR_DEVICE void load_bias(const Part<C>& part) {
    if constexpr (kHas<C, kBias>) bias_.load(p_.bias, p_.float_bias, part.in_row(0));
  }

  CAR_DEVICE void load_pre_weight(const Part<C>& part) {
    if constexpr (kHas<C, kSecondNorm>) {
      pre_weight_.load(p_.pre_weight, p_.float_pre_weight, part.in_row(0));
    }
  }

  CAR_DEVICE void load_weight(const Part<C>& part) {
    weight_.load(p_.weight, p_.float_weight, part.in_row(0));
  }

  CAR_DEVICE void load_norm_bias(const Part<C>& part) {
    norm_bias_.load(p_.norm_bias, p_.float_norm_bias, part.in_row(0));
  }

  CAR_DEVICE void load_scale() {
    scale_ = ptx::load_part_if(p_.scale.data, own(p_.scale), bits_as<uint32_t>(1.0f));
  }

  CAR_DEVICE void load_eps() {
    if constexpr (kHas<C, kEpsOperand>) {
      eps_ = ptx::load_part_if(p_.eps.data, own(p_.eps), bits_as<uint32_t>(p_.options.eps));
    }
  }

  // s + operand in float32.
  template <class Addend>
  CAR_DEVICE static Floats float_sum(const Words& s, const Addend& operand, bool is_float = true) {
    Floats total = unpack_all<C>(s);
    CAR_UNROLL
    for (int k = 0; k < C::K; ++k) accumulate(total[k], operand.values(k, is_float));
    return total;
  }

  CAR_DEVICE Words with_bias(const Part<C>& part, const Words& sum) {
    if (!kHas<C, kBias> || !p_.bias.data) return sum;
    if constexpr (!kEarlyAddends) load_bias(part);
    if (Parameter<C>::kMayBeWider && p_.float_bias) return pack_all<C>(float_sum(sum, bias_));
    return rounded_sum<C>(sum, bias_.words());
  }

  // Adds the residual, and stores that in its dtype. Returns what the norm reads.
  CAR_DEVICE Floats with_residual(const Part<C>& part, const Words& s) {
    const Part<C> kept = part.in_row(residual_row_);
    if constexpr (C::kGeneral) residual_.load_start(p_.residual, p_.float_residual, kept);
    if constexpr (Residual<C>::kMayBeWider) {
      if (p_.float_residual) {
        if constexpr (!kEarlyAddends) residual_.load_rest(p_.residual, true, kept);
        const Floats z = float_sum(s, residual_);
        CAR_UNROLL
        for (int k = 0; k < C::K; ++k) {
          kept.template store_floats<C::kStoresResidualOnce>(p_.out_residual, k, z[k]);
        }
        return z;
      }
    }
    const Words z = rounded_sum<C>(s, residual_.words());
    CAR_UNROLL
    for (int k = 0; k < C::K; ++k) {
      kept.template store<C::kStoresResidualOnce>(p_.out_residual, k, z[k]);
    }
    if (kHas<C, kRare> && p_.rare.norm_before_rounding) return float_sum(s, residual_, false);
    return unpack_all<C>(z);
  }

  CAR_DEVICE void keep(const Part<C>& part, const Floats& v, Squares& squares) {
    stash_.put(part, v);
    CAR_UNROLL
    for (int k = 0; k < C::K; ++k) {
      float total = 0.0f;
      CAR_UNROLL
      for (int i = 0; i < C::N; ++i) total = ptx::multiply_add(v[k][i], v[k][i], total);
      squares.include(part, k, bits_as<uint32_t>(total));
    }
  }

  CAR_DEVICE float eps() const {
    return kHas<C, kEpsOperand> ? bits_as<float>(eps_) : p_.options.eps;
  }

  CAR_DEVICE float inverse_rms(float squares) const {
    return ptx::inverse_root(ptx::multiply_add(squares, p_.inverse_columns, eps()));
  }

  // What the last norm multiplies the stashed row by.
  template <class Meanwhile>
  CAR_DEVICE float last_factor(const Squares& squares, Meanwhile meanwhile) {
    if constexpr (kOnlyLayerNorm) {
      const auto totals = team_.template reduce_each<Sum, 2>({{squares, sums()}}, meanwhile);
      return centre(totals[0], totals[1]);
    } else {
      const float total = team_.reduce(squares, meanwhile);
      if (kHas<C, kCentred> && p_.rare.subtract_mean) {
        return centre(total, team_.reduce(sums(), [] {}));
      }
      return inverse_rms(total);
    }
  }

  CAR_DEVICE Segments<C, Sum> sums() {
    Segments<C, Sum> found;
    team_.each_part(row_, [&](const Part<C>& part) {
      const Floats v = stash_.get(part);
      CAR_UNROLL
      for (int k = 0; k < C::K; ++k) {
        float total = v[k][0];
        CAR_UNROLL
        for (int i = 1; i < C::N; ++i) total = ptx::add(total, v[k][i]);
        found.include(part, k, bits_as<uint32_t>(total));
      }
    });
    return found;
  }

  // Takes the mean off the stashed row, and returns 1 / its deviation. The mean square less the
  // squared mean loses at most a bit while the deviation is the larger. If not, it is summed anew.
  CAR_DEVICE float centre(float squares, float sum) {
    const float mean = ptx::multiply(sum, p_.inverse_columns), squared = ptx::multiply(mean, mean);
    float variance = ptx::multiply_add(squares, p_.inverse_columns, -squared);
    team_.each_part(row_, [&](const Part<C>& part) {
      Floats v = stash_.get(part);
      CAR_UNROLL
      for (int k = 0; k < C::K; ++k) {
        CAR_UNROLL
        for (int i = 0; i < C::N; ++i) {
          v[k][i] = ptx::add(v[k][i], part.left(k) > (C::kRagged ? i : 0) ? -mean : 0.0f);
        }
      }
      stash_.put(part, v);
    });
    const bool cancels = !(squared <= variance);
    if (CAR_UNLIKELY(C::kNarrow ? ptx::any_lane(cancels) : cancels)) {
      Squares again;
      team_.each_part(row_, [&](const Part<C>& part) { keep(part, stash_.get(part), again); });
      const float total = team_.reduce(again, [] {});
      if (cancels) variance = ptx::multiply(total, p_.inverse_columns);
    }
    return ptx::inverse_root(ptx::add(variance, eps()));
  }

  CAR_DEVICE Values<T> gains(int k, const Parameter<C>& weight, bool is_float) const {
    Values<T> g = weight.values(k, is_float);
    CAR_UNROLL
    for (int i = 0; i < C::N; ++i) g[i] = ptx::add(p_.options.weight_offset, g[i]);
    return g;
  }

  CAR_DEVICE void prepare_gains(const Parameter<C>& weight, bool is_float) {
    if constexpr (kEarlyGains) {
      gains_ = gains(0, weight, is_float);
      CAR_UNROLL
      for (int i = 0; i < C::N; ++i) {
        gains_[i] = bits_as<float>(ptx::pinned(bits_as<uint32_t>(gains_[i])));
      }
    }
  }

  CAR_DEVICE Values<T> weighted(Values<T> v, int k, const Parameter<C>& weight,
                                bool is_float) const {
    const Values<T> g = kEarlyGains ? gains_ : gains(k, weight, is_float);
    if (p_.options.round_before_weight) v = rounded<T>(v);
    CAR_UNROLL
    for (int i = 0; i < C::N; ++i) v[i] = ptx::multiply(v[i], g[i]);
    return v;
  }

  // Rounds `y` to the norm's dtype, stores it and returns it.
  CAR_DEVICE Values<T> store_norm(const Part<C>& part, int k, const Values<T>& y) const {
    if constexpr (kHas<C, kWideNorm> && sizeof(T) == 2) {
      if (p_.full_options.wide_norm) {
        part.store_floats(p_.out_norm, k, y);
        return y;
      }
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
      if constexpr (kOnlyLayerNorm && !kEarlyNormBias) load_norm_bias(part);
      Floats y = stash_.get(part);
      CAR_UNROLL
      for (int k = 0; k < C::K; ++k) {
        y[k] = scaled(y[k], factor);
        if (p_.weight.data) y[k] = weighted(y[k], k, weight_, p_.float_weight);
        if constexpr (kOnlyLayerNorm) accumulate(y[k], norm_bias_.values(k, p_.float_norm_bias));
      }
      if (kHas<C, kRare> && p_.norm_bias.data) {
        load_norm_bias(part);
        CAR_UNROLL
        for (int k = 0; k < C::K; ++k) accumulate(y[k], norm_bias_.values(k, p_.float_norm_bias));
      }
      CAR_UNROLL
      for (int k = 0; k < C::K; ++k) y[k] = store_norm(part, k, y[k]);
      if (spans_warps) {
        stash_.put(part, y);
        CAR_UNROLL
        for (int k = 0; k < C::K; ++k) magnitudes.include(part, k, largest_magnitude(y[k]));
      } else if (p_.options.quant != Quant::kNone) {
        quantize_in_warp(p_, part, y, gain);
      }
    });
    if (!spans_warps) return;
    if (C::kGeneral && p_.scale_scope == ScaleScope::kAny) {
      return quantize_any_blocks<C>(p_, row_, stash_.row());
    }
    const uint32_t amax = bits_as<uint32_t>(team_.reduce(magnitudes, [] {}));
    team_.each_part(row_, [&](const Part<C>& part) {
      const Floats y = stash_.get(part);
      CAR_UNROLL
      for (int k = 0; k < C::K; ++k) store_block(p_, part, k, y[k], amax, gain);
    });
  }

  const Params& p_;
  Team<C>& team_;
  const uint32_t row_, residual_row_;
  Stash<C> stash_;
  Residual<C, C::kLoadsInputsOnce> residual_;
  Parameter<C> bias_, pre_weight_, weight_, norm_bias_;
  Values<T> gains_{};
  uint32_t scale_ = 0, eps_ = 0;
};

}  // namespace car
