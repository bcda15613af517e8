// Loads a row program's operands and stores its results, in any of its types.
#pragma once

#include "device/stages/row_operations.cuh"

namespace car {

CAR_DEVICE const ProgramParams& with_program(const Params& p) {
  return static_cast<const ProgramParams&>(p);
}

// One vector's N elements, as they lie in memory.
template <Type kType>
struct Packed {
  static constexpr int kSize = bytes_of(kType), kBytes = N * kSize;
  static constexpr int kWords = ceil_div(kBytes, kWordBytes);

  Array<Word, kWords> words;

  CAR_DEVICE uint32_t& part(int byte) { return words[byte / kWordBytes][byte / 4 % 4]; }
  CAR_DEVICE uint32_t part(int byte) const { return words[byte / kWordBytes][byte / 4 % 4]; }

  CAR_DEVICE auto get(int i) const {
    const uint32_t bits = part(i * kSize);
    if constexpr (kType == Type::kFloat32) {
      return bits_as<float>(bits);
    } else if constexpr (is_float(kType)) {
      return decoded<kType>(kSize == 2 ? bits : bits >> i / 2 % 2 * 16 & 0xFFFF)[i % 2];
    } else {
      return kSize == 4 ? int32_t(bits) : int32_t(bits << (3 - i % 4) * 8) >> 24;
    }
  }

  template <class V>
  CAR_DEVICE static Packed of(const V* v) {
    Packed packed{};
    CAR_UNROLL
    for (int i = 0; i < N; ++i) {
      uint32_t& bits = packed.part(i * kSize);
      if constexpr (kSize == 4) {
        bits = bits_as<uint32_t>(v[i]);
      } else if constexpr (is_float(kType)) {
        if (i % 2 == 0) bits |= encoded<kType>(v[i], v[i + 1]) << i * kSize % 4 * 8;
      } else {
        bits |= (uint32_t(v[i]) & 0xFF) << i % 4 * 8;
      }
    }
    return packed;
  }

  // `bytes` is what is left of the row, here and below.
  template <bool kOnce>
  CAR_DEVICE void load(const char* from, int bytes) {
    if constexpr (kBytes >= kWordBytes) {
      CAR_UNROLL
      for (int i = 0; i < kWords; ++i) {
        words[i] = load_masked<kOnce>(from + i * kWordBytes, bytes - i * kWordBytes);
      }
    } else if (kRagged && bytes > 0 && !is_whole(from, bytes, kBytes)) {
      words[0] = load_bytes(from, smaller(bytes, kBytes), 4);
    } else {
      CAR_UNROLL
      for (int i = 0; i < kBytes; i += 4) part(i) = ptx::load_part_if(bytes > 0, from + i, 0);
    }
  }

  CAR_DEVICE void store(char* to, int bytes) const {
    CAR_UNROLL
    for (int i = 0; i < kWords; ++i) {
      store_masked<smaller(kBytes, kWordBytes)>(to + i * kWordBytes, words[i],
                                                bytes - i * kWordBytes);
    }
  }

  CAR_DEVICE void load_first(bool wanted, const char* from) {
    if constexpr (kSize == 4) part(0) = ptx::load_part_if(wanted, from, 0);
    if constexpr (kSize == 2) part(0) = ptx::load_half_if(wanted, from, 0);
    if constexpr (kSize == 1) part(0) = wanted ? uint8_t(*from) : 0;
  }
};

// The operand at kPlace. It stays packed, so that loading does not wait.
template <Type kType, bool kHasColumns, int kPlace>
class Input {
  static constexpr bool kByRow = kSpec.inputs_by_row >> kPlace & 1;
  static constexpr bool kByRun = kSpec.inputs_by_run >> kPlace & 1;
  static constexpr int kSize = bytes_of(kType);

 public:
  static constexpr bool kWide = kHasColumns;

  CAR_DEVICE static void warm(const Params& p, uint64_t row) {
    constexpr uint32_t kBytes = kSpec.columns * kSize;
    if constexpr (kByRow && kWide && kBytes % kWordBytes == 0) {
      ptx::prefetch(own(with_program(p).inputs[kPlace].tensor) + row * kBytes, kBytes);
    }
  }

  CAR_DEVICE void load(const Params& p, const Part& part) {
    const ProgramInput& input = with_program(p).inputs[kPlace];
    const uint32_t row = kByRow ? part.row : kByRun ? part.row / input.repeats % input.rows : 0;
    if constexpr (kWide) {
      const Part own = part.in_row(row);
      CAR_UNROLL
      for (int k = 0; k < K; ++k) {
        packed_[k].template load<kByRow && kStreams>(own.at<8 * kSize>(input.tensor, k),
                                                     own.bytes<kSize>(k));
      }
    } else {
      packed_[0].load_first(part.columns > 0, own(input.tensor) + uint64_t(row) * kSize);
    }
  }

  CAR_DEVICE auto values() const {
    if constexpr (kWide) {
      Slice<decltype(packed_[0].get(0))> v;
      CAR_EACH v[i] = packed_[i / N].get(i % N);
      return v;
    } else {
      return packed_[0].get(0);
    }
  }

 private:
  Array<Packed<kType>, kWide ? K : 1> packed_{};
};

// `v` is a result's element at `index`.
template <Type kType, class V>
CAR_DEVICE void store_element_if(bool wanted, const Tensor& t, uint64_t index, V v) {
  constexpr int kSize = bytes_of(kType);
  const Slice<V> all = spread(v);
  ptx::store_if<kSize>(wanted, own(t) + index * kSize, Packed<kType>::of(all.at).words[0]);
}

}  // namespace car
