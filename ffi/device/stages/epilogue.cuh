// From a row's rounded sum to its results: bias, first norm, residual, norm, quantiser.
#pragma once

#include "device/stages/quantize.cuh"
#include "device/stages/stash.cuh"

namespace car {

// One row's epilogue. Making it starts the loads that need not wait for the exchange.
class Epilogue {
  using Squares = Segments<Sum>;
  // An operand that is loaded early waits in registers, of which experts' rows or the rows of many
  // ranks leave too few. Without an exchange, more resident rows make better use of them.
  static constexpr bool kHasRoom = K == 2 && !kGeneral && !kExperts && kSpec.operand_words() <= 6;
  static constexpr bool kHasMoreRoom = kHasRoom && (kOneRow || kSpec.residual != Stored::kWider);
  static constexpr bool kEarlyAddends =
      K == 1 || (kHasRoom && (kOneRow || kTwoRanks || kLightExchange));
  static constexpr bool kEarlyWeights =
      K == 1 || (kHasMoreRoom && (kNarrow || kTwoRanks || kLightExchange));
  // A decode kernel's warps have nothing else to issue while the norm's partial sums travel.
  static constexpr bool kEarlyGains = K == 1 && !kNarrow;
  static constexpr bool kMiddleNormBias = kHasRoom && kWorld > 1;
  // Its address misses the constant cache, and a decode kernel's other loads should not wait.
  static constexpr bool kScaleApart = K == 1 && kOneRow && !kNarrow;
  static constexpr bool kHasScale = kSpec.quant == Quant::kFp8 || kSpec.quant == Quant::kNvFp4;

 public:
  CAR_DEVICE Epilogue(const Params& p, Team& team, uint32_t row, uint32_t residual_row)
      : p_(p), team_(team), row_(row), residual_row_(residual_row), stash_(p) {}

  // One thread may call this well ahead, to bring the row's own operands into the L2 cache.
  CAR_DEVICE static void warm(const Params& p, uint64_t residual_row) {
    constexpr uint32_t kBytes = kSpec.columns * kElementBytes * int(kSpec.residual);
    if constexpr (kBytes > 0) ptx::prefetch(own(p.residual) + residual_row * kBytes, kBytes);
  }

  CAR_DEVICE void prefetch() {
    const Part part = team_.first_part(row_), kept = part.in_row(residual_row_);
    if constexpr (!kGeneral) residual_.load_start(p_.residual, kept);
    if constexpr (kEarlyAddends) {
      residual_.load_rest(p_.residual, kept);
      load_bias(part);
    }
    if constexpr (kEarlyWeights) {
      load_pre_weight(part);
      load_weight(part);
      load_eps();
    }
    if constexpr (K == 1) load_norm_bias(part);
    if constexpr (!kScaleApart) load_scale();
  }

  // Any time between `prefetch` and `run`.
  CAR_DEVICE void prefetch_scale() {
    if constexpr (kScaleApart) load_scale();
  }

  // `sum_of(part)` gives the sum over ranks, rounded to the dtype of x. `meanwhile()` runs once all
  // parts have been asked for, at a moment when the team would otherwise be idle. A failed
  // exchange's sums are NaN, which nothing here drops, so it need not be asked.
  template <class SumOf, class Meanwhile, class Exchange>
  CAR_DEVICE void run(SumOf sum_of, Meanwhile meanwhile, const Exchange&) {
    Squares squares;
    team_.each_part(row_, [&](const Part& part) {
      const Words sum = sum_of(part);
      if constexpr (!kSpec.norm) {
        CAR_UNROLL
        for (int k = 0; k < K; ++k) part.store(p_.out_residual, k, sum[k]);
        return;
      }
      const Words s = with_bias(part, sum);
      keep(part, kSpec.pre_norm ? unpack_all(s) : with_residual(part, s), squares);
    });
    if constexpr (!kSpec.norm) return meanwhile();

    // A late load travels during the reduction that comes before its use.
    constexpr bool kLate = !kEarlyWeights && !kGeneral;
    if constexpr (!kEarlyWeights) load_eps();
    if constexpr (kSpec.pre_norm) {
      if constexpr (kLate) load_pre_weight(team_.first_part(row_));
      const float factor = inverse_rms(team_.reduce(squares, [&] { prepare_gains(pre_weight_); }));
      squares = {};
      team_.each_part(row_, [&](const Part& part) {
        if constexpr (kGeneral) load_pre_weight(part);
        Floats s = stash_.get(part);
        CAR_UNROLL
        for (int k = 0; k < K; ++k) {
          s[k] = scaled(s[k], factor);
          s[k] = weighted(s[k], k, pre_weight_);
        }
        keep(part, with_residual(part, pack_all(s)), squares);
      });
    }
    if constexpr (kLate) load_weight(team_.first_part(row_));
    if constexpr (kMiddleNormBias) load_norm_bias(team_.first_part(row_));
    float gain = 0.0f;
    const float factor = last_factor(squares, [&] {
      meanwhile();
      prepare_gains(weight_);
      if constexpr (kHasScale) gain = ptx::reciprocal(bits_as<float>(scale_));
    });
    finish(factor, gain);
  }

  // The residual of a row that only pads this rank's share.
  CAR_DEVICE void zero_residual() {
    team_.each_part(row_, [&](const Part& part) {
      const Part kept = part.in_row(residual_row_);
      CAR_UNROLL
      for (int k = 0; k < K; ++k) {
        if constexpr (kSpec.out_residual == Stored::kWider)
          kept.store_floats(p_.out_residual, k, {});
        if constexpr (kSpec.out_residual == Stored::kAsX) kept.store(p_.out_residual, k, {});
      }
    });
  }

 private:
  CAR_DEVICE void load_bias(const Part& part) { bias_.load(p_.bias, part.in_row(0)); }

  CAR_DEVICE void load_pre_weight(const Part& part) {
    pre_weight_.load(p_.pre_weight, part.in_row(0));
  }

  CAR_DEVICE void load_weight(const Part& part) { weight_.load(p_.weight, part.in_row(0)); }

  CAR_DEVICE void load_norm_bias(const Part& part) {
    norm_bias_.load(p_.norm_bias, part.in_row(0));
  }

  CAR_DEVICE void load_scale() {
    if constexpr (kHasScale) scale_ = ptx::load_part_if(true, own(p_.scale), 0);
  }

  CAR_DEVICE void load_eps() {
    if constexpr (kSpec.eps_operand) eps_ = ptx::load_part_if(true, own(p_.eps_operand), 0);
  }

  // s + operand in float32.
  template <class Addend>
  CAR_DEVICE static Floats float_sum(const Words& s, const Addend& operand) {
    Floats total = unpack_all(s);
    CAR_UNROLL
    for (int k = 0; k < K; ++k) accumulate(total[k], operand.values(k));
    return total;
  }

  CAR_DEVICE Words with_bias(const Part& part, const Words& sum) {
    if constexpr (!has(kSpec.bias)) return sum;
    if constexpr (!kEarlyAddends) load_bias(part);
    return bias_.kWider ? pack_all(float_sum(sum, bias_)) : rounded_sum(sum, bias_.words());
  }

  // Adds the residual, and stores that in its dtype. Returns what the norm reads.
  CAR_DEVICE Floats with_residual(const Part& part, const Words& s) {
    const Part kept = part.in_row(residual_row_);
    if constexpr (kGeneral) residual_.load_start(p_.residual, kept);
    if constexpr (!kEarlyAddends) residual_.load_rest(p_.residual, kept);
    if constexpr (kSpec.residual == Stored::kWider) {
      const Floats z = float_sum(s, residual_);
      CAR_UNROLL
      for (int k = 0; k < K; ++k) kept.store_floats<kStoresResidualOnce>(p_.out_residual, k, z[k]);
      return z;
    }
    const Words z = rounded_sum(s, residual_.words());
    if constexpr (has(kSpec.out_residual)) {
      CAR_UNROLL
      for (int k = 0; k < K; ++k) kept.store<kStoresResidualOnce>(p_.out_residual, k, z[k]);
    }
    return kSpec.norm_before_rounding ? float_sum(s, residual_) : unpack_all(z);
  }

  CAR_DEVICE void keep(const Part& part, const Floats& v, Squares& squares) {
    stash_.put(part, v);
    CAR_UNROLL
    for (int k = 0; k < K; ++k) {
      float total = 0.0f;
      CAR_UNROLL
      for (int i = 0; i < N; ++i) total = ptx::multiply_add(v[k][i], v[k][i], total);
      squares.include(k, bits_as<uint32_t>(total));
    }
  }

  CAR_DEVICE float eps() const { return kSpec.eps_operand ? bits_as<float>(eps_) : p_.eps; }

  CAR_DEVICE float inverse_rms(float squares) const {
    return ptx::inverse_root(ptx::multiply_add(squares, kInverseColumns, eps()));
  }

  // What the last norm multiplies the stashed row by.
  template <class Meanwhile>
  CAR_DEVICE float last_factor(const Squares& squares, Meanwhile meanwhile) {
    if constexpr (kSpec.subtract_mean) {
      const auto totals = team_.reduce_each<Sum, 2>({{squares, sums()}}, meanwhile);
      return centre(totals[0], totals[1]);
    } else {
      return inverse_rms(team_.reduce(squares, meanwhile));
    }
  }

  CAR_DEVICE Segments<Sum> sums() {
    Segments<Sum> found;
    team_.each_part(row_, [&](const Part& part) {
      const Floats v = stash_.get(part);
      CAR_UNROLL
      for (int k = 0; k < K; ++k) {
        float total = v[k][0];
        CAR_UNROLL
        for (int i = 1; i < N; ++i) total = ptx::add(total, v[k][i]);
        found.include(k, bits_as<uint32_t>(total));
      }
    });
    return found;
  }

  // Takes the mean off the stashed row, and returns 1 / its deviation. The mean square less the
  // squared mean loses at most a bit while the deviation is the larger. If not, it is summed anew.
  CAR_DEVICE float centre(float squares, float sum) {
    const float mean = ptx::multiply(sum, kInverseColumns), squared = ptx::multiply(mean, mean);
    float variance = ptx::multiply_add(squares, kInverseColumns, -squared);
    team_.each_part(row_, [&](const Part& part) {
      Floats v = stash_.get(part);
      CAR_UNROLL
      for (int k = 0; k < K; ++k) {
        CAR_UNROLL
        for (int i = 0; i < N; ++i) {
          v[k][i] = ptx::add(v[k][i], part.left(k) > (kRagged ? i : 0) ? -mean : 0.0f);
        }
      }
      stash_.put(part, v);
    });
    const bool cancels = !(squared <= variance);
    if (CAR_UNLIKELY(kNarrow ? ptx::any_lane(cancels) : cancels)) {
      Squares again;
      team_.each_part(row_, [&](const Part& part) { keep(part, stash_.get(part), again); });
      const float total = team_.reduce(again, [] {});
      if (cancels) variance = ptx::multiply(total, kInverseColumns);
    }
    return ptx::inverse_root(ptx::add(variance, eps()));
  }

  template <Stored kStored>
  CAR_DEVICE Values gains(int k, const Operand<kStored>& weight) const {
    Values g = weight.values(k);
    CAR_UNROLL
    for (int i = 0; i < N; ++i) g[i] = ptx::add(p_.weight_offset, g[i]);
    return g;
  }

  template <Stored kStored>
  CAR_DEVICE void prepare_gains(const Operand<kStored>& weight) {
    if constexpr (kEarlyGains && has(kStored)) {
      gains_ = gains(0, weight);
      CAR_UNROLL
      for (int i = 0; i < N; ++i) {
        gains_[i] = bits_as<float>(ptx::pinned(bits_as<uint32_t>(gains_[i])));
      }
    }
  }

  template <Stored kStored>
  CAR_DEVICE Values weighted(Values v, int k, const Operand<kStored>& weight) const {
    if constexpr (!has(kStored)) return v;
    const Values g = kEarlyGains ? gains_ : gains(k, weight);
    if (kSpec.round_before_weight) v = rounded(v);
    CAR_UNROLL
    for (int i = 0; i < N; ++i) v[i] = ptx::multiply(v[i], g[i]);
    return v;
  }

  // Rounds `y` to the norm's dtype, stores it and returns it.
  CAR_DEVICE Values store_norm(const Part& part, int k, const Values& y) const {
    if constexpr (kSpec.wide_norm && kElementBytes == 2) {
      if constexpr (kSpec.out_norm) part.store_floats(p_.out_norm, k, y);
      return y;
    }
    const Word word = pack(y);
    if constexpr (kSpec.out_norm) part.store(p_.out_norm, k, word);
    return unpack(word);
  }

  CAR_DEVICE void finish(float factor, float gain) {
    constexpr ScaleScope kScope = kSpec.scale_scope();
    Segments<Largest> magnitudes;
    team_.each_part(row_, [&](const Part& part) {
      if constexpr (kGeneral) load_weight(part);
      Floats y = stash_.get(part);
      CAR_UNROLL
      for (int k = 0; k < K; ++k) y[k] = weighted(scaled(y[k], factor), k, weight_);
      if constexpr (K != 1 && !kMiddleNormBias) load_norm_bias(part);
      CAR_UNROLL
      for (int k = 0; k < K; ++k) {
        if constexpr (has(kSpec.norm_bias)) accumulate(y[k], norm_bias_.values(k));
        y[k] = store_norm(part, k, y[k]);
      }
      if constexpr (kScope != ScaleScope::kLanes) {
        stash_.put(part, y);
        CAR_UNROLL
        for (int k = 0; k < K; ++k) magnitudes.include(k, largest_magnitude(y[k]));
      } else if constexpr (kSpec.quant != Quant::kNone) {
        quantize_in_warp(p_, part, y, gain);
      }
    });
    if constexpr (kScope == ScaleScope::kAny) quantize_any_blocks(p_, row_, stash_.row());
    if constexpr (kScope == ScaleScope::kRow) quantize_row(magnitudes, gain);
  }

  CAR_DEVICE void quantize_row(const Segments<Largest>& magnitudes, float gain) {
    const uint32_t amax = bits_as<uint32_t>(team_.reduce(magnitudes, [] {}));
    team_.each_part(row_, [&](const Part& part) {
      const Floats y = stash_.get(part);
      CAR_UNROLL
      for (int k = 0; k < K; ++k) store_block(p_, part, k, y[k], amax, gain);
    });
  }

  const Params& p_;
  Team& team_;
  const uint32_t row_, residual_row_;
  Stash stash_;
  Operand<kSpec.residual, kLoadsInputsOnce> residual_;
  Operand<kSpec.bias> bias_;
  Operand<kSpec.pre_weight> pre_weight_;
  Operand<kSpec.weight> weight_;
  Operand<kSpec.norm_bias> norm_bias_;
  Values gains_{};
  uint32_t scale_ = 0, eps_ = 0;
};

}  // namespace car
