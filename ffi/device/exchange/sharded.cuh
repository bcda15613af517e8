// Two-shot with a sharded residual: only finished results are gathered.
//   1. Scatter each row to its owner. Slot s is row s / W of rank s % W's share.
//   2. The owner adds the W rows, and runs the epilogue into its own results.
//   3. It reads that row of norm, codes and scales back, and pushes it to every peer as one record.
//   4. The peers poll for the record, and copy it to their results.
// A team is one block here, so a block barrier separates steps 2 and 3. A reduce-scatter stops
// after step 2, and an all-gather starts there, with the owner's own row as the sum.
#pragma once

#include "device/exchange/linked.cuh"
#include "device/exchange/reduce_scatter.cuh"
#include "device/stages/records.cuh"

namespace car {

template <class Reducer>
class ShardedBy : public Linked {
 public:
  using Linked::Linked;

  CAR_DEVICE int lead() const { return scatters() ? stage() : 0; }
  CAR_DEVICE int trail() const { return gathers() ? stage() : 0; }
  CAR_DEVICE bool finishes(int slot) const { return is_real(slot) && owns(slot); }
  CAR_DEVICE bool pads(int slot) const { return exists(slot) && owns(slot) && !is_real(slot); }

  CAR_DEVICE uint32_t residual_row(int slot) const {
    return p_.first_row + slot / kWorld;  // `first_row` counts rows of a share here
  }

  CAR_DEVICE uint32_t row(int slot) const {
    return gathers() ? among_all(slot) : residual_row(slot);
  }

  CAR_DEVICE void before(int slot) {
    const int next = slot + lead();
    if (scatters() && is_real(next)) Reducer{p_, team_, link_}.scatter(next, among_all(next));
  }

  CAR_DEVICE Words sum(int slot, const Part& part) {
    Words words;
    if (!scatters()) {
      // The owner keeps the same NaN as its peers get.
      words = part.in_row(residual_row(slot)).load(p_.x);
      CAR_UNROLL
      for (int k = 0; k < K; ++k) words[k] = sealed(words[k]);
      return words;
    }
    Reducer{p_, team_, link_}.reduce(slot, part, [&](const auto& total) { words = total; });
    return words;
  }

  CAR_DEVICE void after(int slot) {
    if (!gathers()) return;
    if (finishes(slot)) publish(slot);
    const int earlier = slot - trail();
    if (is_real(earlier) && (!owns(earlier) || kSpec.multicast)) collect(earlier);
  }

  // Codes and their scales arrive in different threads, so after a failure only whole rows of
  // poison are sure to dequantise to NaN.
  CAR_DEVICE void end() {
    if (gathers() && ptx::any_thread(link_.failed())) {
      CAR_NO_UNROLL
      for (int slot = team_.index(); slot < p_.rows; slot += team_.count()) {
        CAR_NO_UNROLL
        for (int i = ptx::thread(); is_real(slot) && i < kRecordWords; i += kThreads) {
          RecordWord::of(p_, row(slot), i).store(filled(kEmpty));
        }
      }
    }
    link_.close();
  }

 private:
  CAR_DEVICE bool scatters() const { return kSpec.halves != Halves::kGather; }
  CAR_DEVICE bool gathers() const { return kSpec.halves != Halves::kScatter; }

  CAR_DEVICE uint32_t among_all(int slot) const {
    return among_all_rows(p_, slot % kWorld, residual_row(slot));
  }

  CAR_DEVICE bool owns(int slot) const { return slot % kWorld == link_.rank(); }
  CAR_DEVICE bool is_real(int slot) const {
    return exists(slot) && in_one_run(p_, slot % kWorld, residual_row(slot)) < p_.total_rows;
  }

  CAR_DEVICE uint32_t offset(int slot, int word) const {
    return p_.peers.area_bytes + slot * kRecordBytes + word * kWordBytes;
  }

  CAR_DEVICE void publish(int slot) {
    // Other warps' results hold NaN if one has failed, and peers must not take those for a sum.
    if (ptx::any_thread(link_.failed())) return;
    CAR_NO_UNROLL
    for (int i = ptx::thread(); i < kRecordWords; i += kThreads) {
      const RecordWord word = RecordWord::of(p_, row(slot), i);
      const Word sent = sealed(word.masked(word.load()));
      lamport().to_all(offset(slot, i), false,
                       [&](char* to, auto store) { store(true, to, sent); });
    }
  }

  CAR_DEVICE void collect(int slot) {
    constexpr int kBatch = 2;
    CAR_NO_UNROLL
    for (int first = 0; first < kRecordWords; first += kBatch * kThreads) {
      auto index = [&](int i) -> int { return first + i * kThreads + ptx::thread(); };
      auto exists = [&](int i) { return index(i) < kRecordWords; };
      auto inbox = [&](int i) { return lamport().inbox(offset(slot, index(i))); };
      Array<Word, kBatch> words{};
      link_.wait(
          [&] {
            CAR_UNROLL
            for (int i = 0; i < kBatch; ++i) words[i] = ptx::load_relaxed_if(exists(i), inbox(i));
            return is_missing(words[0]) || is_missing(words[1]);
          },
          [&] { return slot % kWorld; });
      CAR_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (!exists(i) || link_.failed()) continue;
        const RecordWord word = RecordWord::of(p_, row(slot), index(i));
        word.store(word.masked(words[i]));
        lamport().clear_if(true, inbox(i));
      }
    }
  }
};

using Sharded = ShardedBy<PushToOwner>;

}  // namespace car
