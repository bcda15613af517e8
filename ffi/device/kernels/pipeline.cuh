// Two-shot for long messages, on few multiprocessors. shared/pipeline.h has the schedule.
//   1. Scatter each row to its owner's ring.
//   2. The owner adds the W rows in rank order. It sends every peer the sum, or, if it alone runs
//      the epilogue, reads the results back a little later and sends those as a record.
//   3. The peers run the epilogue on the sum, or copy the record to their results.
// A reduce-scatter stops after the owner's epilogue, and an all-gather has the owner's own row as
// the sum. Every read is asked for some reads ahead of its use, so the team only issues.
#pragma once

#include "device/stages/epilogue.cuh"
#include "device/stages/records.cuh"
#include "device/stages/totals.cuh"
#include "device/transport/read_ahead.cuh"
#include "device/transport/rings.cuh"

namespace car {

template <class Ending>
class PipelinedTeam {
  static constexpr bool kScatters = kPipeline.scatters, kRecords = kPipeline.sends_records;
  static constexpr bool kSendsSums = kPipeline.gathers && !kRecords;
  static constexpr int kPeerReads = kPipeline.peer_reads, kGathered = kPipeline.gathered_reads;
  static constexpr int kFirstOwn = kPipeline.peers * kPeerReads;
  static constexpr int kFirstPublished = kFirstOwn + kPipeline.own_reads;

  // The block's `index`th row of a rank's share.
  struct Row {
    int index;
    uint32_t in_share, among_all;
    bool exists, is_real;  // One that exists may only pad the share.
  };

 public:
  CAR_DEVICE PipelinedTeam(const Params& p, Rings& rings, int rows)
      : p_(p), team_(p), rings_(rings), rows_(rows) {}

  CAR_DEVICE void run() {
    if (!Rings::signals()) {
      CAR_UNROLL
      for (int read = 0; read < kPipeline.depth; ++read) fetch(read);
      if constexpr (kSpec.totals > 0) Totals(p_, team_).resume();
    }
    rings_.each_round(rows_, [&](int round) {
      round_ = round;
      run_round();
    });
    if (kSpec.totals > 0 && !Rings::signals()) Totals(p_, team_).store();
  }

  // For the epilogue. A whole team learns of a failure at once.
  CAR_DEVICE bool failed() const { return rings_.failed(); }
  CAR_DEVICE bool rank_has_failed() const { return failed(); }

 private:
  CAR_DEVICE void run_round() {
    team_.start_visit();
    const Row own = row_of(rings_.rank(), kPipeline.own_lag);
    Ending ending = ending_of(own);
    // Its operands then arrive during the peers' turns, if those need no registers for their own.
    if (!kSendsSums && own.is_real) prefetch(ending);
    // Without an epilogue, most of a turn is finding its reads, which unrolling does beforehand.
    constexpr bool kUnrolls = kScatters && !kSpec.norm && !kSpec.program;
    each<kPipeline.peers, kUnrolls>([&](int between) { serve_peer(between); });
    finish_own(own, ending);
    if constexpr (kRecords) publish();
  }

  CAR_DEVICE Row row_of(uint32_t owner, int lag) const {
    const int index = round_ - lag;
    const uint32_t in_share = p_.first_row + ptx::block() + index * ptx::blocks();
    const bool exists = uint32_t(index) < uint32_t(rows_);
    const bool pads =
        kSpec.halves == Halves::kBoth && in_one_run(p_, owner, in_share) >= p_.total_rows;
    return {index, in_share, among_all_rows(p_, owner, in_share), exists, exists && !pads};
  }

  CAR_DEVICE Row scattered(uint32_t between, int lag) const {
    Row row = row_of(rings_.after(between), lag);
    if constexpr (kPipeline.in_rank_order) row.is_real &= between < kWorld - 1;
    return row;
  }

  // The rank whose results are taken in that turn.
  CAR_DEVICE uint32_t collected(uint32_t between) const {
    return kPipeline.in_rank_order ? between : rings_.before(between);
  }

  CAR_DEVICE static uint32_t residual_row(const Row& row) {
    return kSpec.sharded ? row.in_share : row.among_all;
  }

  CAR_DEVICE Ending ending_of(const Row& row) {
    return Ending(p_, team_, kPipeline.gathers ? row.among_all : row.in_share, residual_row(row));
  }

  CAR_DEVICE Part part_of(const Row& row) const { return team_.first_part(row.among_all); }

  // The word of a record that a thread's vector k is, in the `read`th part of that.
  CAR_DEVICE int record_word(int read, int k) const {
    return read * K * kThreads + team_.first_part(0).vector(k);
  }

  CAR_DEVICE void serve_peer(uint32_t between) {
    const int first = between * kPeerReads;
    const Row theirs = row_of(collected(between), kPipeline.collect_lag);
    Ending ending = ending_of(theirs);
    if (kSendsSums && theirs.is_real) prefetch(ending);
    if constexpr (kScatters) send(scattered(between, 0), between, take(first));
    if constexpr (kSendsSums) {
      const Words sum = take(first + kScatters);
      if (theirs.is_real) finish(ending, sum);
    }
    if constexpr (kRecords) {
      CAR_UNROLL
      for (int read = 0; read < kGathered; ++read) {
        const Words words = or_poison(take(first + kScatters + read));
        each_record_word(theirs, read,
                         [&](int k, const RecordWord& word) { word.store(words[k]); });
      }
    }
  }

  CAR_DEVICE void finish_own(const Row& own, Ending& ending) {
    constexpr bool kManySends = kWorld > 3;  // which are then enough for the operands to arrive
    const bool finishes = own.is_real && !kPipeline.in_rank_order;
    if (kSendsSums && !kManySends && finishes) prefetch(ending);
    Words sum;
    if constexpr (kScatters) {
      Floats total = empty_sum();
      each<kWorld>([&](int sender) {
        const Words words = take(kFirstOwn + sender);
        CAR_UNROLL
        for (int k = 0; k < K; ++k) accumulate(total[k], unpack(words[k]));
        // Otherwise the additions wait until the row is known to exist, with every rank's words.
        CAR_UNROLL
        for (int i = 0; i < K * N; ++i) {
          float& value = total[i / N][i % N];
          value = bits_as<float>(ptx::pinned(bits_as<uint32_t>(value)));
        }
      });
      sum = pack_all(total);
    } else {
      sum = take(kFirstOwn);
    }
    if constexpr (kSendsSums) {
      if (kManySends && finishes) prefetch(ending);
      const Part part = part_of(own);
      send_to_all(own, kScatters, sum, [&](int k) { return part.valid(k); });
    }
    if (finishes) finish(ending, sum);
    if (kSpec.sharded && own.exists && !own.is_real) ending.zero_residual();
  }

  CAR_DEVICE static void prefetch(Ending& ending) {
    if constexpr (!CAR_SPILLED) ending.prefetch();
  }

  CAR_DEVICE void finish(Ending& ending, const Words& sum) {
    if constexpr (CAR_SPILLED) ending.prefetch();
    ending.prefetch_scale();
    auto within = [&](const Part& part) {
      Words words = or_poison(sum);
      CAR_UNROLL
      for (int k = 0; k < K; ++k) words[k] = part.valid(k) ? words[k] : Word{};
      return words;
    };
    ending.run(within, [] {}, *this);
  }

  CAR_DEVICE void publish() {
    ptx::sync_block();  // A record's words are other threads' results.
    const Row own = row_of(rings_.rank(), kPipeline.publish_lag);
    CAR_UNROLL
    for (int read = 0; read < kGathered; ++read) {
      send_to_all(own, kScatters + read, take(kFirstPublished + read),
                  [&](int k) { return record_word(read, k) < kRecordWords; });
    }
  }

  template <class Valid>
  CAR_DEVICE void send_to_all(const Row& row, int read, const Words& words, Valid valid) const {
    if (!row.is_real || failed()) return;
    if (char* to = rings_.all_outboxes(row.index, read)) {
      CAR_UNROLL
      for (int k = 0; k < K; ++k) {
        if (valid(k)) ptx::multicast_store(to + in_row() + k * kSegmentBytes, words[k]);
      }
      return;
    }
    each<kPipeline.peers>(
        [&](int between) { store(rings_.outbox(row.index, between, read), words, valid); });
  }

  CAR_DEVICE void send(const Row& row, uint32_t between, const Words& words) const {
    if (!row.is_real || failed()) return;
    const Part part = part_of(row);
    store(rings_.outbox(row.index, between, 0), words, [&](int k) { return part.valid(k); });
  }

  template <class Valid>
  CAR_DEVICE void store(char* outbox, const Words& words, Valid valid) const {
    CAR_UNROLL
    for (int k = 0; k < K; ++k) {
      ptx::store_relaxed_if(valid(k), outbox + in_row() + k * kSegmentBytes, words[k]);
    }
  }

  // This round's read of that number.
  CAR_DEVICE Words take(int read) {
    const Words words = ahead_.take();
    fetch(read + kPipeline.depth);
    return words;
  }

  // Starts a read, counted from this round's first.
  CAR_DEVICE void fetch(uint32_t number) {
    const int later = number / kPipeline.reads, read = number % kPipeline.reads;
    if (read < kFirstOwn) {
      const uint32_t between = read / kPeerReads;
      if (kScatters && read % kPeerReads == 0) {
        fetch_x(scattered(between, -later));
      } else {
        const Row row = row_of(collected(between), kPipeline.collect_lag - later);
        fetch_sent(row, kPipeline.in_rank_order ? rings_.before(between) : between,
                   read % kPeerReads);
        if constexpr (kSendsSums) warm(row);
      }
    } else if (!kRecords || read < kFirstPublished) {
      const Row own = row_of(rings_.rank(), kPipeline.own_lag - later);
      const uint32_t sender = read - kFirstOwn;
      if (!kScatters || sender == rings_.rank()) {
        fetch_x(own);
      } else {
        fetch_sent(own, rings_.before(sender), 0);
      }
      if (sender == 0) warm(own);
    } else {
      const Row own = row_of(rings_.rank(), kPipeline.publish_lag - later);
      each_record_word(own, read - kFirstPublished, [&](int k, const RecordWord& word) {
        word.whole() ? ahead_.read_if(true, k, word.at) : ahead_.put(k, word.load());
      });
    }
    ahead_.end();
  }

  CAR_DEVICE void fetch_x(const Row& row) const {
    const Part part = part_of(row).in_row(kScatters ? row.among_all : row.in_share);
    CAR_UNROLL
    for (int k = 0; k < K; ++k)
      ahead_.template read_if<Evict::kFirst>(row.is_real && part.valid(k), k, part.at(p_.x, k));
  }

  CAR_DEVICE void fetch_sent(const Row& row, uint32_t between, int read) const {
    const char* from = rings_.inbox(row.index, between, read) + in_row();
    CAR_UNROLL
    for (int k = 0; k < K; ++k) {
      const bool valid = kRecords && read >= kScatters
                             ? record_word(read - kScatters, k) < kRecordWords
                             : part_of(row).valid(k);
      ahead_.read_if(row.is_real && !failed() && valid, k, from + k * kSegmentBytes);
    }
  }

  CAR_DEVICE void warm(const Row& row) const {
    if (row.is_real && ptx::thread() == 0) Ending::warm(p_, residual_row(row));
  }

  template <class Visit>
  CAR_DEVICE void each_record_word(const Row& row, int read, Visit visit) const {
    CAR_UNROLL
    for (int k = 0; k < K; ++k) {
      const int word = record_word(read, k);
      if (row.is_real && word < kRecordWords) visit(k, RecordWord::of(p_, row.among_all, word));
    }
  }

  template <int kCount, bool kUnrolls = true, class Visit>
  CAR_DEVICE static void each(Visit visit) {
    if constexpr (kUnrolls && kCount <= (CAR_SPILLED ? 1 : 8)) {
      CAR_UNROLL
      for (int i = 0; i < kCount; ++i) visit(i);
    } else {
      CAR_NO_UNROLL
      for (int i = 0; i < kCount; ++i) visit(i);
    }
  }

  CAR_DEVICE uint32_t in_row() const { return team_.first_part(0).first * kWordBytes; }

  CAR_DEVICE Words or_poison(Words words) const {
    if (CAR_UNLIKELY(failed())) {
      CAR_UNROLL
      for (int k = 0; k < K; ++k) words[k] = filled(~0u);
    }
    return words;
  }

  const Params& p_;
  Team team_;
  Rings& rings_;
  ReadAhead<kPipeline.depth> ahead_;
  const int rows_;
  int round_ = 0;
};

template <class Ending = Epilogue>
CAR_DEVICE void pipeline(const Params& p) {
  ptx::wait_for_earlier_kernels();
  if (p.next_is_ours) ptx::let_next_kernel_start();
  Link link(p);
  link.open(link.load_start());
  Rings rings(p, link);
  const int rows = ceil_div(p.rows / kWorld + ptx::blocks() - ptx::block(), ptx::blocks()) - 1;
  PipelinedTeam<Ending>(p, rings, rows).run();
  if (Rings::signals()) return;
  link.close();
  if ((kSpec.swizzled || kRareTiles) && p.first_row == 0) zero_scale_padding(p);
}

}  // namespace car
