// The schedule of a pipelined exchange, as the host and the kernel both derive it from a Spec.
//
// A block works in rounds, each of which moves one row of every rank's share a stage further. A
// round is a fixed list of reads of at most a row each: some for each peer, and then its own row's.
// Some rounds make a step, and after each step the block signals its twins on the other ranks.
#pragma once

#include "shared/spec.h"

namespace car {

struct Pipeline {
  bool scatters, gathers;
  bool sends_records;  // owners run the epilogue and send its results, and otherwise the sum
  // Every rank then finishes all rows in one order, so that their totals have the same bits. For
  // that an owner is its own last peer, and sends itself its sums.
  bool in_rank_order;
  int peers;
  int places;  // in a ring, for each row. With one for each rank, a sender's is the same on all.
  uint32_t read_bytes;

  int gathered_reads;  // of what an owner sends
  int peer_reads, own_reads, reads;
  int depth;  // reads that are under way

  // These count rounds.
  int step;
  int ahead;  // how far `depth` reaches
  // From a write to the peer's use of it. The signal follows at the end of the step, and has the
  // whole next one to arrive before the peer reads ahead.
  int lag;
  int own_lag, publish_lag, collect_lag;  // behind the scatter
  int ring;  // until a place is written again, which takes a signal from its reader

  constexpr explicit Pipeline(const Spec& s)
      : scatters(s.halves != Halves::kGather),
        gathers(s.halves != Halves::kScatter),
        sends_records(gathers && s.sharded && (s.norm || s.program)),
        in_rank_order(s.totals && !s.sharded),
        peers(s.world - !in_rank_order),
        places(s.multicast ? s.world : peers),
        read_bytes(s.threads * s.vectors * kWordBytes),
        gathered_reads(sends_records ? ceil_div(RecordSections(s).words() * kWordBytes, read_bytes)
                                     : gathers),
        peer_reads(scatters + gathered_reads),
        own_reads(scatters ? s.world : 1),
        reads(peers * peer_reads + own_reads + sends_records * gathered_reads),
        depth(s.depth),
        step(s.step),
        ahead(ceil_div(depth, reads)),
        lag(2 * step + ahead),
        own_lag(scatters ? lag : 0),
        publish_lag(own_lag + (sends_records ? ahead : 0)),
        collect_lag(publish_lag + lag),
        ring(lag + 2 * step) {}

  // The lag of the last stage that writes to peers, and that of the last of all.
  constexpr int writing_lag() const { return gathers ? publish_lag : 0; }
  constexpr int last_lag() const { return writing_lag() + lag; }

  // What peers write for a block in a round, and what the block takes of the workspace.
  constexpr int64_t round_bytes() const { return int64_t(places) * peer_reads * read_bytes; }
  constexpr int64_t block_bytes() const { return ring * round_bytes(); }
};

}  // namespace car
