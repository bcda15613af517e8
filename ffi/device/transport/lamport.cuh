// Data that announces its own arrival.
//
// A Lamport buffer is all ones whenever a call starts to use it. A sender stores words in which no
// 32-bit part is all ones into the receiver's buffer. The receiver polls its own memory until all
// four parts have changed, since a 16-byte store may tear, and clears every word that it read
// before its kernel ends. No word is written twice in a call, so any layout may follow any other.
#pragma once

#include "device/transport/link.cuh"

namespace car {

constexpr uint32_t kEmpty = 0xFFFFFFFF;

// All ones is NaN in every float format, so it travels as another NaN of every format.
CAR_DEVICE Word sealed(Word w) {
  CAR_UNROLL
  for (int i = 0; i < 4; ++i) w[i] = w[i] == kEmpty ? 0x7FFF7FFF : w[i];
  return w;
}

CAR_DEVICE bool is_missing(Word w) {
  return Largest::of(Largest::of(w[0], w[1]), Largest::of(w[2], w[3])) == kEmpty;
}

// The words that a thread awaits at a time, as far as it has registers for them. Each batch costs a
// trip to memory. Blackwell's code needs more registers for the same work.
constexpr int kPolledWords =
    K == 1                 ? 8
    : kGeneral || kExperts ? 2 * K
    : ptx::kBlackwell      ? (kSpec.one_shot ? 8 : 2 * K)
    : kLightExchange && kSpec.lean && K == 2 && kWorld <= 8 && !kSpec.backward ? 16
                                                                               : 8;

template <class>
constexpr bool kIsAddress = false;
template <>
constexpr bool kIsAddress<char*> = true;

// Offsets count bytes from the start of this call's buffer.
class Lamport {
 public:
  // Where a thread's part is in a row.
  CAR_DEVICE static uint32_t in_row(const Part& part) { return part.first * kWordBytes; }

  // Where its part from `sender` is among the rows of all W ranks. Each warp's W parts lie
  // together, so that the distances between them are constants.
  static constexpr uint32_t kSenderBytes = K * kSegmentBytes;
  CAR_DEVICE uint32_t in_rows(const Part& part, uint32_t sender) const {
    return ((part.first - lane()) * kWorld + lane()) * kWordBytes + sender * kSenderBytes;
  }

  CAR_DEVICE explicit Lamport(Link& link) : link_(link) {}

  CAR_DEVICE char* at(uint32_t rank, uint32_t offset) const {
    return link_.workspace(0) + (link_.lamport() + offset) + link_.distance(rank);
  }

  CAR_DEVICE char* inbox(uint32_t offset) const { return at(link_.rank(), offset); }

  // `w` must be sealed. In a stream it is held in the cache until it is cleared.
  CAR_DEVICE void send_if(bool wanted, char* to, Word w) const {
    constexpr Evict kEvict = kStreams && !kMayFitCache ? Evict::kLast : Evict::kNormally;
    ptx::store_relaxed_if<kEvict>(wanted & !link_.failed(), to, w);
  }

  CAR_DEVICE static void clear_if(bool wanted, char* at) {
    ptx::store_relaxed_if<kStreams ? Evict::kFirst : Evict::kNormally>(wanted, at, filled(kEmpty));
  }

  // Calls `send(to, store)` with the address of `offset` on every rank, or on the switch. A
  // multicast store reaches the sender too, whether it asks for that or not.
  template <class Send>
  CAR_DEVICE void to_all(uint32_t offset, bool to_self, Send send) const {
    if (link_.multicast_view()) {
      send(link_.multicast_view() + link_.lamport() + offset, [&](bool wanted, char* to, Word w) {
        if (wanted && !link_.failed()) ptx::multicast_store(to, w);
      });
      return;
    }
    char* first = ptx::pinned(at(0, offset));
    // Each rank starts at its neighbour, so that they do not all write to one peer at once.
    each_rank(to_self || kSpec.multicast, [&](uint32_t i) {
      const uint32_t next = link_.rank() + 1 + i;
      const uint32_t peer =
          is_power_of_two(kWorld) ? next % kWorld : next - (next >= kWorld) * kWorld;
      send(first + link_.distance(peer),
           [&](bool wanted, char* to, Word w) { send_if(wanted, to, w); });
    });
  }

  // The rest works on a thread's whole part.

  CAR_DEVICE void send(uint32_t peer, uint32_t offset, const Part& part, Words words) const {
    CAR_UNROLL
    for (int k = 0; k < K; ++k) {
      send_if(part.valid(k), at(peer, offset) + k * kSegmentBytes, sealed(words[k]));
    }
  }

  CAR_DEVICE void broadcast(uint32_t offset, const Part& part, Words words, bool to_self) const {
    CAR_UNROLL
    for (int k = 0; k < K; ++k) words[k] = sealed(words[k]);
    to_all(offset, to_self, [&](char* to, auto store) {
      CAR_UNROLL
      for (int k = 0; k < K; ++k) store(part.valid(k), to + k * kSegmentBytes, words[k]);
    });
  }

  CAR_DEVICE void clear(uint32_t offset, const Part& part) const {
    clear(true, inbox(offset), part);
  }

  CAR_DEVICE Words receive(uint32_t offset, const Part& part, uint32_t sender) const {
    const char* from = ptx::pinned(inbox(offset));
    Words words{};
    link_.wait(
        [&] {
          peek(true, from, part, words);
          return lacks(words);
        },
        [&] { return sender; });
    return or_poison(words);
  }

  // Waits for every rank's part, the first at `offset`, and adds them in rank order.
  // If `held`, this rank's own is `own` or at that address, and not in the buffer.
  template <class Own = Words>
  CAR_DEVICE Words sum(uint32_t offset, const Part& part, const Own& own = {},
                       bool held = false) const {
    constexpr bool kAtAddress = kIsAddress<Own>;
    constexpr uint32_t kGroup = smaller<uint32_t>(kWorld, kPolledWords / K);
    Floats total = empty_sum();
    CAR_NO_UNROLL
    for (uint32_t first = 0; first < kWorld; first += kGroup) {
      const char* from = ptx::pinned(inbox(offset + first * kSenderBytes));
      auto exists = [&](uint32_t i) { return kWorld % kGroup == 0 || first + i < kWorld; };
      auto is_held = [&](uint32_t i) { return held && first + i == link_.rank(); };
      Array<Words, kGroup> rows{};
      auto awaits = [&](uint32_t i) { return !(kAtAddress && is_held(i)) & lacks(rows[i]); };
      link_.wait(
          [&] {
            bool missing = false;
            CAR_UNROLL
            for (uint32_t i = 0; i < kGroup; ++i) {
              if constexpr (kAtAddress) {
                peek(exists(i), is_held(i) ? own : from + i * kSenderBytes, part, rows[i]);
              } else {
                peek(exists(i) & !is_held(i), from + i * kSenderBytes, part, rows[i]);
              }
            }
            CAR_UNROLL
            for (uint32_t i = 0; i < kGroup; ++i) missing |= awaits(i);
            return missing;
          },
          [&] {
            uint32_t suspect = 0;
            CAR_UNROLL
            for (uint32_t i = 0; i < kGroup; ++i) {
              if (awaits(i)) suspect = first + i;
            }
            return suspect;
          });
      CAR_UNROLL
      for (uint32_t i = 0; i < kGroup * K; ++i) {
        if (!exists(i / K)) break;
        Word w = rows[i / K][i % K];
        if constexpr (!kAtAddress) w = is_held(i / K) ? own[i % K] : w;
        accumulate(total[i % K], unpack(w));
      }
    }
    return or_poison(pack_all(total));
  }

  // Clears what `sum` read.
  CAR_DEVICE void clear_all(uint32_t offset, const Part& part, bool held = false) const {
    char* first = inbox(offset);
    each_rank(true, [&](uint32_t sender) {
      clear(!held || sender != link_.rank(), first + sender * kSenderBytes, part);
    });
  }

  CAR_DEVICE Words or_poison(Words words) const {
    CAR_UNROLL
    for (int k = 0; k < K; ++k) {
      if (link_.failed()) words[k] = filled(kEmpty);
    }
    return words;
  }

 private:
  // Counts to W, or to W - 1.
  template <class Visit>
  CAR_DEVICE void each_rank(bool all, Visit visit) const {
    if constexpr (kWorld <= (kGeneral ? 2 : 8)) {
      CAR_UNROLL
      for (uint32_t i = 0; i < kWorld - 1; ++i) visit(i);
      if (all) visit(kWorld - 1);
    } else {
      CAR_NO_UNROLL
      for (uint32_t i = 0; i < kWorld - !all; ++i) visit(i);
    }
  }

  CAR_DEVICE static void clear(bool wanted, char* at, const Part& part) {
    CAR_UNROLL
    for (int k = 0; k < K; ++k) clear_if(wanted & part.valid(k), at + k * kSegmentBytes);
  }

  // Words that are not read stay zero. Zeroing them at each poll frees their registers between
  // polls, which only a one-row kernel can do without.
  CAR_DEVICE static void peek(bool wanted, const char* from, const Part& part, Words& words) {
    CAR_UNROLL
    for (int k = 0; k < K; ++k) {
      words[k] = ptx::load_relaxed_if(wanted & part.valid(k), from + k * kSegmentBytes,
                                      kOneRow ? words[k] : Word{});
    }
  }

  CAR_DEVICE static bool lacks(const Words& words) {
    bool missing = false;
    CAR_UNROLL
    for (int k = 0; k < K; ++k) missing |= is_missing(words[k]);
    return missing;
  }

  Link& link_;
};

}  // namespace car
