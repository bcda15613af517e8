// Moving 16-byte vectors between memory, their packed form and float32.
#pragma once

#include "device/config.cuh"
#include "device/ptx.cuh"

namespace car {

template <class T>
CAR_DEVICE Values<T> unpack(Word w) {
  Values<T> v;
  CAR_UNROLL
  for (int i = 0; i < 4; ++i) {
    if constexpr (std::is_same_v<T, float>) {
      v[i] = bits_as<float>(w[i]);
    } else if constexpr (std::is_same_v<T, __half>) {
      float2 pair = __half22float2(bits_as<__half2>(w[i]));
      v[2 * i] = pair.x;
      v[2 * i + 1] = pair.y;
    } else {
      v[2 * i] = bits_as<float>(w[i] << 16);
      v[2 * i + 1] = bits_as<float>(w[i] & 0xFFFF0000);
    }
  }
  return v;
}

// Rounds to nearest even.
template <class T>
CAR_DEVICE Word pack(const Values<T>& v) {
  Word w;
  CAR_UNROLL
  for (int i = 0; i < 4; ++i) {
    if constexpr (std::is_same_v<T, float>) {
      w[i] = bits_as<uint32_t>(v[i]);
    } else if constexpr (std::is_same_v<T, __half>) {
      w[i] = bits_as<uint32_t>(__floats2half2_rn(v[2 * i], v[2 * i + 1]));
    } else {
      w[i] = bits_as<uint32_t>(__floats2bfloat162_rn(v[2 * i], v[2 * i + 1]));
    }
  }
  return w;
}

template <class T>
CAR_DEVICE Values<T> rounded(const Values<T>& v) {
  return unpack<T>(pack<T>(v));
}

template <int N>
CAR_DEVICE void accumulate(Array<float, N>& total, const Array<float, N>& v) {
  CAR_UNROLL
  for (int i = 0; i < N; ++i) total[i] = ptx::add(total[i], v[i]);
}

template <int N>
CAR_DEVICE Array<float, N> scaled(Array<float, N> v, float factor) {
  CAR_UNROLL
  for (int i = 0; i < N; ++i) v[i] = ptx::multiply(v[i], factor);
  return v;
}

// T(a + b). float32 has over twice the bits of a 16-bit T, so a sum that is rounded to float32
// first, as the recipe says, ends at the same value.
template <class C>
CAR_DEVICE typename C::Words rounded_sum(typename C::Words a, const typename C::Words& b) {
  CAR_UNROLL
  for (int i = 0; i < C::K * 4; ++i) {
    uint32_t& part = a[i / 4][i % 4];
    if constexpr (sizeof(typename C::T) == 2) {
      part = ptx::add_pairs<typename C::T>(part, b[i / 4][i % 4]);
    } else {
      part = bits_as<uint32_t>(ptx::add(bits_as<float>(part), bits_as<float>(b[i / 4][i % 4])));
    }
  }
  return a;
}

// A sum's first value. Adding to -0 changes nothing, not even the sign of a zero.
template <class C>
CAR_DEVICE typename C::Floats empty_sum() {
  typename C::Floats total;
  CAR_UNROLL
  for (int i = 0; i < C::K * C::N; ++i) total[i / C::N][i % C::N] = -0.0f;
  return total;
}

template <class C>
CAR_DEVICE typename C::Words pack_all(const typename C::Floats& v) {
  typename C::Words words;
  CAR_UNROLL
  for (int k = 0; k < C::K; ++k) words[k] = pack<typename C::T>(v[k]);
  return words;
}

template <class C>
CAR_DEVICE typename C::Floats unpack_all(const typename C::Words& words) {
  typename C::Floats v;
  CAR_UNROLL
  for (int k = 0; k < C::K; ++k) v[k] = unpack<typename C::T>(words[k]);
  return v;
}

// This rank's copy of a tensor.
CAR_DEVICE char* own(const Tensor& t) { return t.data + ptx::rank_in_launch() * t.rank_stride; }

CAR_DEVICE const LeafParams& with_leaves(const Params& p) {
  return static_cast<const LeafParams&>(p);
}

// Up to 16 bytes at any alignment, in groups of four that are `stride` apart. The rest is zero.
CAR_COLD Word load_bytes(const char* from, int bytes, uint64_t stride) {
  Word w{};
  CAR_UNROLL
  for (int i = 0; i < kWordBytes; ++i) {
    if (i < bytes) w[i / 4] |= uint32_t(uint8_t(from[i / 4 * stride + i % 4])) << (i % 4 * 8);
  }
  return w;
}

CAR_COLD void store_bytes(char* to, Word w, int bytes, uint64_t stride) {
  CAR_UNROLL
  for (int i = 0; i < kWordBytes; ++i) {
    if (i < bytes) to[i / 4 * stride + i % 4] = char(w[i / 4] >> (i % 4 * 8));
  }
}

CAR_DEVICE bool is_whole(const char* at, int bytes, int wanted) {
  return bytes >= wanted && reinterpret_cast<uintptr_t>(at) % wanted == 0;
}

// `bytes` is what is left of the row. Unless rows may be ragged, that is nothing, or a whole
// aligned word.
template <class C, bool kOnce = C::kStreams>
CAR_DEVICE Word load_masked(const char* from, int bytes) {
  if (C::kRagged && bytes > 0 && !is_whole(from, bytes, kWordBytes))
    return load_bytes(from, bytes, 4);
  return ptx::load_if<kOnce>(bytes > 0, from);
}

template <class C, int kBytes = kWordBytes, bool kOnce = C::kStreams>
CAR_DEVICE void store_masked(char* to, Word w, int bytes) {
  if (C::kRagged && bytes > 0 && !is_whole(to, bytes, kBytes)) {
    store_bytes(to, w, bytes < kBytes ? bytes : kBytes, 4);
  } else {
    ptx::store_if<kBytes, kOnce>(bytes > 0, to, w);
  }
}

// The K vectors of one row that a thread holds at a time. A warp's are 32 * K consecutive ones,
// unless it holds several narrow rows.
template <class C>
struct Part {
  uint32_t row;
  int columns;     // in this row
  uint32_t pitch;  // columns in every other row
  uint32_t first;
  uint32_t narrow_lanes;
  int leaf = 0;  // whose row it is

  // How many lanes of this warp hold the row.
  CAR_DEVICE uint32_t lanes() const { return C::kNarrow ? narrow_lanes : kWarp; }
  CAR_DEVICE uint32_t vector(int k) const { return first + k * lanes(); }
  CAR_DEVICE uint32_t column(int k) const { return vector(k) * C::N; }
  CAR_DEVICE int left(int k) const { return columns - int(column(k)); }
  CAR_DEVICE bool valid(int k) const { return left(k) > 0; }

  // The same columns of another row.
  CAR_DEVICE Part in_row(uint32_t other) const {
    return {other, columns, pitch, first, narrow_lanes, leaf};
  }

  // Where vector k is in a tensor whose elements have kBits each.
  template <int kBits = 8 * sizeof(typename C::T)>
  CAR_DEVICE char* at(const Tensor& t, int k) const {
    constexpr uint32_t kVectorBytes = C::N * kBits / 8;
    const uint32_t row_bytes = kBits < 8 ? pitch / 2 : pitch * (kBits / 8);
    return own(t) + (uint64_t(row) * row_bytes + first * kVectorBytes) + k * lanes() * kVectorBytes;
  }

  // How many bytes of the row there are from vector k on.
  template <int kSize = sizeof(typename C::T)>
  CAR_DEVICE int bytes(int k) const {
    return C::kRagged ? left(k) * kSize : valid(k) ? C::N * kSize : 0;
  }

  // An absent tensor has none.
  template <int kSize = sizeof(typename C::T)>
  CAR_DEVICE int bytes(const Tensor& t, int k) const {
    if constexpr (C::kRagged) return t.data ? bytes<kSize>(k) : 0;
    return (t.data != nullptr) & valid(k) ? C::N * kSize : 0;
  }

  template <bool kOnce = C::kStreams>
  CAR_DEVICE typename C::Words load(const Tensor& t) const {
    typename C::Words words;
    CAR_UNROLL
    for (int k = 0; k < C::K; ++k) words[k] = load_masked<C, kOnce>(at(t, k), bytes(t, k));
    return words;
  }

  template <bool kOnce = C::kStreams>
  CAR_DEVICE void store(const Tensor& t, int k, Word w) const {
    store_masked<C, kWordBytes, kOnce>(at(t, k), w, bytes(t, k));
  }

  // Into a tensor that holds float32, where T has 16 bits. The whole warp must call this.
  template <bool kOnce = C::kStreams>
  CAR_DEVICE void store_floats(const Tensor& t, int k, const Values<typename C::T>& v) const {
    const auto words = bits_as<Array<Word, 2>>(v);
    if constexpr (kPairsLanes) {
      // Neighbours trade halves, so that each store fills the 32-byte sectors that it touches.
      const bool odd = first & 1;
      Word of_even, of_odd;
      CAR_UNROLL
      for (int i = 0; i < 4; ++i) {
        const uint32_t theirs = ptx::from_partner(odd ? words[0][i] : words[1][i], 1);
        of_even[i] = odd ? theirs : words[0][i];
        of_odd[i] = odd ? words[1][i] : theirs;
      }
      char* to = at<32>(t, k) - odd * kWordBytes;
      const int pair_left = t.data ? left(k) + odd * C::N : 0;
      store_masked<C, kWordBytes, kOnce>(to, of_even, pair_left);
      store_masked<C, kWordBytes, kOnce>(to + 2 * kWordBytes, of_odd, pair_left - C::N);
    } else {
      CAR_UNROLL
      for (int i = 0; i < 2; ++i) {
        store_masked<C, kWordBytes, kOnce>(at<32>(t, k) + i * kWordBytes, words[i],
                                           bytes<4>(t, k) - i * kWordBytes);
      }
    }
  }

 private:
  // The trade lengthens a decode kernel's path, and a full-featured one has no registers for it.
  static constexpr bool kPairsLanes = C::K > 1 && !C::kIsFull;
};

// A Part of an operand that holds T, or float32 if the kernel has the feature kFloats. It stays
// packed and its loads have no branch, so that loading does not wait.
template <class C, unsigned kFloats, bool kOnce>
class Operand {
  using T = typename C::T;

 public:
  static constexpr bool kMayBeWider = kHas<C, kFloats> && sizeof(T) == 2;

  CAR_DEVICE void load(const Tensor& t, bool is_float, const Part<C>& part) {
    load_start(t, is_float, part);
    load_rest(t, is_float, part);
  }

  // The first word of each vector, which is all of it unless the operand is wider than T.
  CAR_DEVICE void load_start(const Tensor& t, bool is_float, const Part<C>& part) {
    if constexpr (kMayBeWider) {
      low_ = load_words(t, is_float, part, 0);
    } else {
      low_ = part.template load<kOnce>(t);
    }
  }

  CAR_DEVICE void load_rest(const Tensor& t, bool is_float, const Part<C>& part) {
    if constexpr (kMayBeWider) high_ = load_words(t, is_float, part, kWordBytes);
  }

  // Vector k alone, for a use that can wait for it. The rows must be aligned.
  CAR_DEVICE static Values<T> load_one(const Tensor& t, bool is_float, const Part<C>& part, int k) {
    if constexpr (kMayBeWider) {
      if (is_float) {
        const char* from = part.template at<32>(t, k);
        return bits_as<Values<T>>(
            Array<Word, 2>{{ptx::load_if<kOnce>(part.valid(k), from),
                            ptx::load_if<kOnce>(part.valid(k), from + kWordBytes)}});
      }
    }
    return unpack<T>(ptx::load_if<kOnce>(part.valid(k), part.at(t, k)));
  }

  // All of it, unless it is wider than T.
  CAR_DEVICE const typename C::Words& words() const { return low_; }

  CAR_DEVICE Values<T> values(int k, bool is_float) const {
    if constexpr (kMayBeWider) {
      if (is_float) return bits_as<Values<T>>(Array<Word, 2>{{low_[k], high_[k]}});
    }
    return unpack<T>(low_[k]);
  }

 private:
  CAR_DEVICE static typename C::Words load_words(const Tensor& t, bool is_float,
                                                 const Part<C>& part, int skip) {
    const uint32_t size = is_float ? 4 : 2;
    const bool present = (t.data != nullptr) & (is_float | (skip == 0));
    const char* row = own(t) + uint64_t(part.row) * (part.pitch * size);
    typename C::Words words;
    CAR_UNROLL
    for (int k = 0; k < C::K; ++k) {
      const int bytes = C::kRagged ? part.left(k) * int(size) - skip : part.bytes(k);
      words[k] = load_masked<C, kOnce>(row + part.column(k) * size + skip, present ? bytes : 0);
    }
    return words;
  }

  typename C::Words low_{}, high_{};
};

template <class C, bool kOnce = C::kStreams>
using Residual = Operand<C, kFloatResidual, kOnce>;

// A weight or a bias. Every row reads it, so it stays in the cache.
template <class C>
using Parameter = Operand<C, kFloatParameters, false>;

}  // namespace car
