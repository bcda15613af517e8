// Moving 16-byte vectors between memory, their packed form and float32.
#pragma once

#include "device/config.cuh"
#include "device/ptx.cuh"

namespace car {

// The two 16-bit values of a part of a word.
template <Dtype kDtype = kSpec.dtype>
CAR_DEVICE Array<float, 2> from_pair(uint32_t pair) {
  if constexpr (kDtype == Dtype::kFloat16) return ptx::from_float16_pair(pair);
  return {{bits_as<float>(pair << 16), bits_as<float>(pair & 0xFFFF0000)}};
}

CAR_DEVICE Values unpack(Word w) {
  Values v;
  CAR_UNROLL
  for (int i = 0; i < N; ++i) v[i] = N == 4 ? bits_as<float>(w[i]) : from_pair(w[i / 2])[i % 2];
  return v;
}

// Rounds to nearest even.
CAR_DEVICE Word pack(const Values& v) {
  Word w;
  CAR_UNROLL
  for (int i = 0; i < 4; ++i) {
    w[i] = N == 4 ? bits_as<uint32_t>(v[i]) : ptx::to_pair<kSpec.dtype>(v[2 * i], v[2 * i + 1]);
  }
  return w;
}

CAR_DEVICE Values rounded(const Values& v) { return unpack(pack(v)); }

// The `index`th four values, as float32.
CAR_DEVICE Word float_word(const Values& v, int index) {
  Word w;
  CAR_UNROLL
  for (int i = 0; i < 4; ++i) w[i] = bits_as<uint32_t>(v[(4 * index + i) % N]);
  return w;
}

CAR_DEVICE Values from_float_words(Word low, Word high) {
  Values v;
  CAR_UNROLL
  for (int i = 0; i < N; ++i) v[i] = bits_as<float>((i < 4 ? low : high)[i % 4]);
  return v;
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

// a + b in the dtype of x. float32 has over twice the bits of a 16-bit one, so a sum that is
// rounded to float32 first, as the recipe says, ends at the same value.
CAR_DEVICE Words rounded_sum(Words a, const Words& b) {
  CAR_UNROLL
  for (int i = 0; i < K * 4; ++i) {
    uint32_t& part = a[i / 4][i % 4];
    if constexpr (kElementBytes == 2) {
      part = ptx::add_pairs<kSpec.dtype>(part, b[i / 4][i % 4]);
    } else {
      part = bits_as<uint32_t>(ptx::add(bits_as<float>(part), bits_as<float>(b[i / 4][i % 4])));
    }
  }
  return a;
}

// A sum's first value. Adding to -0 changes nothing, not even the sign of a zero.
CAR_DEVICE Floats empty_sum() {
  Floats total;
  CAR_UNROLL
  for (int i = 0; i < K * N; ++i) total[i / N][i % N] = -0.0f;
  return total;
}

CAR_DEVICE Words pack_all(const Floats& v) {
  Words words;
  CAR_UNROLL
  for (int k = 0; k < K; ++k) words[k] = pack(v[k]);
  return words;
}

CAR_DEVICE Floats unpack_all(const Words& words) {
  Floats v;
  CAR_UNROLL
  for (int k = 0; k < K; ++k) v[k] = unpack(words[k]);
  return v;
}

CAR_DEVICE void pin(Words& words) {
  CAR_UNROLL
  for (int i = 0; i < 4 * K; ++i) words[i / 4][i % 4] = ptx::pinned(words[i / 4][i % 4]);
}

CAR_DEVICE uint32_t rank_in_launch() { return kSpec.stacked ? ptx::grid_row() : 0; }

// This rank's copy of a tensor.
CAR_DEVICE char* own(const Tensor& t) { return t.data + rank_in_launch() * t.rank_stride; }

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
template <bool kOnce = kStreams>
CAR_DEVICE Word load_masked(const char* from, int bytes) {
  if (kRagged && bytes > 0 && !is_whole(from, bytes, kWordBytes)) return load_bytes(from, bytes, 4);
  return ptx::load_if<kOnce>(bytes > 0, from);
}

template <int kBytes = kWordBytes, bool kOnce = kStreams>
CAR_DEVICE void store_masked(char* to, Word w, int bytes) {
  if (kRagged && bytes > 0 && !is_whole(to, bytes, kBytes)) {
    store_bytes(to, w, bytes < kBytes ? bytes : kBytes, 4);
  } else {
    ptx::store_if<kBytes, kOnce>(bytes > 0, to, w);
  }
}

// The K vectors of one row that a thread holds at a time. A warp's are 32 * K consecutive ones,
// unless it holds several narrow rows.
struct Part {
  static constexpr uint32_t kLanes = kNarrow ? kSpec.lanes : kWarp;  // of a warp that hold the row

  uint32_t row;
  int columns;     // in this row
  uint32_t pitch;  // columns in every other row
  uint32_t first;
  int leaf = 0;  // whose row it is

  CAR_DEVICE uint32_t vector(int k) const { return first + k * kLanes; }
  CAR_DEVICE uint32_t column(int k) const { return vector(k) * N; }
  // The columns from vector k on. No caller looks beyond two vectors.
  CAR_DEVICE int left(int k) const { return kCovered ? 2 * N : columns - int(column(k)); }
  CAR_DEVICE bool valid(int k) const { return left(k) > 0; }

  // The same columns of another row.
  CAR_DEVICE Part in_row(uint32_t other) const { return {other, columns, pitch, first, leaf}; }

  // Where vector k is in a tensor whose elements have kBits each.
  template <int kBits = 8 * kElementBytes>
  CAR_DEVICE char* at(const Tensor& t, int k) const {
    constexpr uint32_t kVectorBytes = N * kBits / 8;
    const uint32_t row_bytes = kBits < 8 ? pitch / 2 : pitch * (kBits / 8);
    return own(t) + (uint64_t(row) * row_bytes + first * kVectorBytes) + k * kLanes * kVectorBytes;
  }

  // How many bytes of the row there are from vector k on.
  template <int kSize = kElementBytes>
  CAR_DEVICE int bytes(int k) const {
    return kRagged ? left(k) * kSize : valid(k) ? N * kSize : 0;
  }

  template <bool kOnce = kStreams>
  CAR_DEVICE Words load(const Tensor& t) const {
    Words words;
    CAR_UNROLL
    for (int k = 0; k < K; ++k) words[k] = load_masked<kOnce>(at(t, k), bytes(k));
    return words;
  }

  // The first or the second word of each vector, from a tensor that is wider than x.
  template <bool kOnce>
  CAR_DEVICE Words load_floats(const Tensor& t, int half) const {
    Words words;
    CAR_UNROLL
    for (int k = 0; k < K; ++k) {
      const int skip = half * kWordBytes;
      words[k] = load_masked<kOnce>(at<32>(t, k) + skip, bytes<4>(k) - skip);
    }
    return words;
  }

  template <bool kOnce = kStreams>
  CAR_DEVICE void store(const Tensor& t, int k, Word w) const {
    store_masked<kWordBytes, kOnce>(at(t, k), w, bytes(k));
  }

  // Into a tensor that is wider than x. The whole warp must call this.
  template <bool kOnce = kStreams>
  CAR_DEVICE void store_floats(const Tensor& t, int k, const Values& v) const {
    const Word low = float_word(v, 0), high = float_word(v, 1);
    // Neighbours trade halves, so that each store fills the 32-byte sectors that it touches. That
    // would lengthen a decode kernel's path.
    if constexpr (K > 1 && !kRagged) {
      const bool odd = first & 1;
      Word of_even, of_odd;
      CAR_UNROLL
      for (int i = 0; i < 4; ++i) {
        const uint32_t theirs = ptx::from_partner(odd ? low[i] : high[i], 1);
        of_even[i] = odd ? theirs : low[i];
        of_odd[i] = odd ? high[i] : theirs;
      }
      char* to = at<32>(t, k) - odd * kWordBytes;
      const int pair_left = left(k) + odd * N;
      store_masked<kWordBytes, kOnce>(to, of_even, pair_left);
      store_masked<kWordBytes, kOnce>(to + 2 * kWordBytes, of_odd, pair_left - N);
    } else {
      store_masked<kWordBytes, kOnce>(at<32>(t, k), low, bytes<4>(k));
      store_masked<kWordBytes, kOnce>(at<32>(t, k) + kWordBytes, high, bytes<4>(k) - kWordBytes);
    }
  }
};

// A Part of an operand, which is zero if that is absent. It stays packed, so that loading does not
// wait. Every row reads a weight or a bias, so those are not loaded kOnce.
template <Stored kStored, bool kOnce = false>
class Operand {
 public:
  static constexpr bool kWider = kStored == Stored::kWider;

  CAR_DEVICE void load(const Tensor& t, const Part& part) {
    load_start(t, part);
    load_rest(t, part);
  }

  // The first word of each vector, which is all of it unless the operand is wider than x.
  CAR_DEVICE void load_start(const Tensor& t, const Part& part) {
    if constexpr (kWider) low_ = part.load_floats<kOnce>(t, 0);
    if constexpr (kStored == Stored::kAsX) low_ = part.load<kOnce>(t);
  }

  CAR_DEVICE void load_rest(const Tensor& t, const Part& part) {
    if constexpr (kWider) high_ = part.load_floats<kOnce>(t, 1);
  }

  // Vector k alone, for a use that can wait for it. The rows must be aligned.
  CAR_DEVICE static Values load_one(const Tensor& t, const Part& part, int k) {
    auto word = [&](const char* from) { return ptx::load_if<kOnce>(part.valid(k), from); };
    if constexpr (!kWider) return unpack(word(part.at(t, k)));
    const Word low = word(part.at<32>(t, k));
    return from_float_words(low, word(part.at<32>(t, k) + kWordBytes));
  }

  CAR_DEVICE void pin() { car::pin(low_); }

  // All of it, unless it is wider than x.
  CAR_DEVICE const Words& words() const { return low_; }

  CAR_DEVICE Values values(int k) const {
    return kWider ? from_float_words(low_[k], high_[k]) : unpack(low_[k]);
  }

 private:
  Words low_{}, high_{};
};

}  // namespace car
