// What every row program's epilogue has in common. host/row_source.cc writes the rest.
//
// A program can drop a NaN, as a mask does, so a failed exchange is not left to arithmetic. A warp
// whose wait gave up stores NaN in every float result, and adds NaN to every reduction. The others
// look for a failure whenever a reduction comes out as NaN.
#pragma once

#include "device/stages/row_buffers.cuh"
#include "device/stages/stash.cuh"
#include "device/stages/totals.cuh"

namespace car {

template <class Kind>
struct Reduction {
  Segments<typename Kind::Join> segments;
  float total;

  CAR_DEVICE void end(float key) { total = Kind::value(bits_as<uint32_t>(key)); }
};

class RowFrame {
  // As in epilogue.cuh, an operand that is loaded early waits in registers.
  static constexpr bool kHasRoom = K == 2 && !kExperts && kSpec.operand_words() <= 6;
  static constexpr bool kEarly =
      !kGeneral && !CAR_SPILLED && (K == 1 || (kHasRoom && (kOneRow || kLightExchange)));

 public:
  // Gathered results are stored at `row`. All else belongs to `own_row`.
  CAR_DEVICE RowFrame(const Params& p, Team& team, uint32_t row, uint32_t own_row)
      : p_(p), team_(team), row_(row), own_row_(own_row), stash_(p) {}

  // The other steps of the named epilogue, of which a program has no need.
  CAR_DEVICE void prefetch_scale() {}
  CAR_DEVICE void zero_residual() {}

 protected:
  template <class Operand>
  CAR_DEVICE void load_early(Operand& input) const {
    if constexpr (kEarly || !Operand::kWide) input.load(p_, team_.first_part(own_row_));
  }

  template <class Operand>
  CAR_DEVICE void load_late(Operand& input, const Part& part) const {
    if constexpr (!kEarly && Operand::kWide) input.load(p_, part.in_row(own_row_));
  }

  template <class Visit>
  CAR_DEVICE void each_part(Visit visit) const {
    team_.each_part(row_, visit);
  }

  template <class Exchange>
  CAR_DEVICE Slice<float> take_sum(const Part& part, const Words& sum, const Exchange& exchange) {
    failed_ = exchange.failed();
    const Floats v = unpack_all(sum);
    if constexpr (kGeneral && kSpec.norm) stash_.put(part, v);
    return bits_as<Slice<float>>(v);
  }

  CAR_DEVICE Slice<float> kept_sum(const Part& part) {
    return bits_as<Slice<float>>(stash_.get(part));
  }

  template <class Kind>
  CAR_DEVICE void include(Reduction<Kind>& reduction, const Part& part,
                          const Slice<float>& v) const {
    CAR_UNROLL
    for (int k = 0; k < K; ++k) {
      uint32_t key = Kind::key(v[k * N]);
      CAR_UNROLL
      for (int i = 1; i < N; ++i) {
        key = Kind::Join::of(key, !kRagged || part.left(k) > i ? Kind::key(v[k * N + i]) : 0);
      }
      reduction.segments.include(k, failed_ ? Kind::key(not_a_number()) : part.valid(k) ? key : 0);
    }
  }

  // One reduction, or two that join their keys alike.
  template <class Exchange, class Meanwhile, class Kind, class... Other>
  CAR_DEVICE void reduce(const Exchange& exchange, Meanwhile meanwhile, Reduction<Kind>& first,
                         Reduction<Other>&... other) {
    const auto keys = team_.reduce_each<typename Kind::Join, 1 + sizeof...(Other)>(
        {{first.segments, other.segments...}}, meanwhile);
    first.end(keys[0]);
    (other.end(keys[1]), ...);
    if constexpr (kWorld > 1) {
      if (CAR_UNLIKELY(first.total != first.total)) failed_ |= exchange.rank_has_failed();
    }
  }

  // A result with an element for each kColumns.
  template <Type kType, int kColumns, bool kGathered, class V>
  CAR_DEVICE void store(int place, const Part& any, Slice<V> v) const {
    const Tensor& result = with_program(p_).results[place];
    const Part part = any.in_row(kGathered ? row_ : own_row_);
    constexpr int kSize = bytes_of(kType);
    CAR_EACH v[i] = sendable<kType, kGathered>(v[i]);
    CAR_UNROLL
    for (int k = 0; k < K; ++k) {
      if constexpr (kColumns == 1) {
        Packed<kType> packed = Packed<kType>::of(v.at + k * N);
        CAR_UNROLL
        for (int i = 0; i < packed.kBytes; i += 4) {
          if (is_float(kType) && failed_) packed.part(i) = ~0u;
        }
        packed.store(part.at<8 * kSize>(result, k), part.bytes<kSize>(k));
      } else {
        CAR_UNROLL
        for (int i = 0; i < N; i += kColumns) {
          const uint32_t column = part.column(k) + i;
          const uint64_t index =
              uint64_t(part.row) * (kSpec.columns / kColumns) + column / kColumns;
          store_element_if<kType>(part.left(k) > i && column % kColumns == 0, result, index,
                                  or_poison<kType>(v[k * N + i]));
        }
      }
    }
  }

  // A result with one element a row.
  template <Type kType, int, bool kGathered, class V>
  CAR_DEVICE void store(int place, const Part& part, V v) const {
    store_element_if<kType>(part.first == 0 && part.columns > 0, with_program(p_).results[place],
                            kGathered ? row_ : own_row_,
                            or_poison<kType>(sendable<kType, kGathered>(v)));
  }

  CAR_DEVICE void add_to_total(int which, Slice<float> v) const {
    CAR_EACH v[i] = or_poison<Type::kFloat32>(v[i]);
    CAR_UNROLL
    for (int k = 0; k < K; ++k) Totals(p_, team_).add(which, k, bits_as<Floats>(v)[k]);
  }

 private:
  // The wire would change a NaN of all ones, and the owner must keep what its peers get. Narrower
  // floats have lost such bits by the time they are stored.
  template <Type kType, bool kGathered, class V>
  CAR_DEVICE static V sendable(V v) {
    if constexpr (kGathered && kType == Type::kFloat32) return v != v ? not_a_number() : v;
    return v;
  }

  template <Type kType, class V>
  CAR_DEVICE V or_poison(V v) const {
    if constexpr (is_float(kType)) return failed_ ? not_a_number() : v;
    return v;
  }

  const Params& p_;
  Team& team_;
  const uint32_t row_, own_row_;
  Stash stash_;
  bool failed_ = false;
};

}  // namespace car
