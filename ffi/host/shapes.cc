#include "host/shapes.h"

#include <algorithm>
#include <bit>

#include "shared/workspace_layout.h"

namespace car {
namespace {

constexpr int kWarpThreads = kWarp;
constexpr int kGeneralVectors = kWarp * kWarp;  // that a general kernel's block covers at a time
constexpr int kMostVectors = 4;

// A multiprocessor has four schedulers, so that many warps issue without waiting for each other.
constexpr int kSchedulers = 4;

// The rest are tuned on Hopper. Each changes speed alone, and never a result.

// A block with a vector a thread is the fastest up to this many warps; more of them queue.
constexpr int kUnqueuedWarps = 2 * kSchedulers;
// Adding experts' rows takes several times the instructions, so a second warp already queues.
constexpr int kUnqueuedExpertWarps = kSchedulers;
// A thread with one vector stores float32 in half sectors, and a full block of those queues.
constexpr int kUnqueuedWideningWarps = kUnqueuedWarps - 1;
// A row's only block is slower than two halves from this many warps, which all wait at once.
constexpr int kHalvedWarps = 14;
// Fewer blocks than this cannot ask for a prefetch as fast as the memory delivers it.
constexpr int kPrefetchingBlocks = 32;
// Narrow rows take a vector a thread up to this many warps a multiprocessor.
constexpr int kThinNarrowWarps = 32;
// From this many rows a multiprocessor, a norm is bound by throughput and not by latency.
constexpr int kStreamRows = 7;
// Every supported multiprocessor holds this many blocks.
constexpr int kMostBackwardBlocks = 16;
// A flat array's rows are halved until each multiprocessor has this many,
constexpr int kFlatRowsEach = 2;
// but not below a vector for each thread of a block that does not queue.
constexpr int kShortestFlatVectors = kUnqueuedWarps * kWarpThreads;
constexpr int kShortestLowLatencyFlatVectors = kSchedulers * kWarpThreads;

// Multiprocessors come in pairs. A larger cluster needs neighbours, which leaves some unused.
int placeable_blocks(int blocks, int cluster) { return cluster > 2 ? blocks * 3 / 4 : blocks; }

// Vectors for each thread in the kernels that every exchange has.
int usual_vectors(const Call& call) {
  return call.exchange->fp8_wire ? kPacketValues / kWarpThreads / call.values_per_word() : 2;
}

// The kernels that can run a call, and the most specialised of each shape, which the table lists
// last.
class Candidates {
 public:
  explicit Candidates(const Call& call) {
    const unsigned needed = features_needed(call.params);
    for (const Kernel& kernel : call.exchange->kernels) {
      const KernelKey& key = kernel.key;
      if (key.pass != call.pass || key.dtype != call.dtype) continue;
      if (!can_run(key.features, needed)) continue;
      if (key.world && uint32_t(key.world) != call.params.peers.world) continue;
      // A kernel for many rows also takes one a team.
      best_[key.vectors][int(key.rows)] = &kernel;
      if (key.rows == Rows::kMany) best_[key.vectors][int(Rows::kOne)] = &kernel;
    }
  }

  const Kernel* best(int vectors, Rows rows) const { return best_[vectors][int(rows)]; }

 private:
  const Kernel* best_[kMostVectors + 1][kKindsOfRows] = {};
};

bool is_aligned(const Params& p, int values_per_word) {
  uint64_t bits = 0;
  for (const Tensor* t :
       {&p.x, &p.residual, &p.weight, &p.bias, &p.pre_weight, &p.experts.shared, &p.out_residual,
        &p.out_norm, &p.backward.input, &p.norm_bias, &p.expert_bias.bias}) {
    bits |= reinterpret_cast<uintptr_t>(t->data) | t->rank_stride;
  }
  bits |= reinterpret_cast<uintptr_t>(p.out_quant.data);
  return bits % kWordBytes == 0 && (p.columns | p.last_columns) % values_per_word == 0;
}

class Chooser {
 public:
  Chooser(const Call& call, const Params& p, const Limits& limits)
      : call_(call), p_(p), limits_(limits), candidates_(call) {}

  // A one-row kernel is taken where every row can have a team of its own.
  Fit fit(Shape shape) const {
    if (shape.narrow) return narrow(shape.vectors);
    const Fit straight = fit(shape, Rows::kOne);
    return local() || straight.teams >= p_.total_rows ? straight : fit(shape, Rows::kMany);
  }

  Fit best() const {
    const Fit general = fit({usual_vectors(call_), 1}, Rows::kGeneral);
    if (!is_aligned(p_, call_.values_per_word()) || p_.scale_scope == ScaleScope::kAny) {
      return general;
    }
    if (Fit f = best_narrow(); f.teams) return f;
    const int64_t rows = p_.total_rows;
    const int warps = ceil_div(p_.columns, call_.values_per_word() * kWarpThreads);
    const int spread = widest_spread(warps);

    // Once warps queue for a multiprocessor, fewer and wider ones have less to issue in all.
    const int unqueued = unqueued_warps();
    if (call_.exchange->low_latency && warps > unqueued * spread) {
      for (int vectors : {2, kMostVectors}) {
        if (Fit f = most_even(vectors); f.teams) return f;
      }
    }
    // With more vectors a thread, the norm's weight is loaded late, and would wait for the
    // prefetch.
    if (local() && !call_.next_weight.empty()) {
      const int sharing = std::min({ceil_div(kPrefetchingBlocks, rows), warps / 2, kMaxCluster});
      const int cluster = std::bit_ceil(unsigned(std::max(ceil_div(warps, unqueued), sharing)));
      if (Fit f = smallest_cluster(1, std::max(spread, cluster), rows); f.teams) return f;
    }
    // Few rows are a race against latency, which one vector a thread wins.
    if (!local() || (rows <= limits_.multiprocessors && warps <= unqueued * spread)) {
      if (Fit f = smallest_cluster(1, spread, rows); f.teams) return halved(f);
    }
    // Many rows are a stream, in which more vectors a thread mean fewer instructions a byte.
    if (local() && streams() && warps > kMostVectors) {
      if (Fit f = smallest_cluster(kMostVectors, 1, 1); f.teams) return f;
    }
    if (spread > 1) {
      if (Fit f = smallest_cluster(usual_vectors(call_), spread, rows); f.teams) return f;
    }
    const Fit usual = smallest_cluster(usual_vectors(call_), 1, 1);
    return usual.teams ? halved(usual) : general;
  }

  // Teams keep totals over their rows, so they loop even without an exchange. As few are taken as
  // need no more turns, since each one's totals must be added to the others'.
  Fit backward() const {
    if (!is_aligned(p_, call_.values_per_word())) return {};
    Fit f = fit({usual_vectors(call_), 1}, Rows::kMany);
    if (!f.teams) return f;
    if (local()) {
      const int resident = f.kernel->resident_threads;
      f.teams = limits_.multiprocessors * std::clamp(resident / f.threads, 1, kMostBackwardBlocks);
    }
    if (p_.backward.totals()) f.teams = std::min<int64_t>(f.teams, call_.scratch_rows);
    f.teams = ceil_div(int64_t(p_.total_rows), ceil_div(int64_t(p_.total_rows), f.teams));
    return f;
  }

  Fit leaves() const {
    if (!call_.exchange->squares) return fit({usual_vectors(call_), 1}, Rows::kLeaves);
    const Kernel* kernel = candidates_.best(kMostVectors, Rows::kLeaves);
    // A warp takes a row, and the warps spread over all multiprocessors.
    const int blocks = std::min(kMaxBlocks, limits_.multiprocessors);
    const int warps =
        std::min<int64_t>(ceil_div(p_.total_rows, blocks), kernel->max_threads / kWarpThreads);
    return {.kernel = kernel,
            .threads = warps * kWarpThreads,
            .lanes = kWarpThreads,
            .teams = blocks * warps};
  }

 private:
  bool local() const { return call_.exchange->local; }
  bool streams() const { return p_.total_rows >= int64_t(kStreamRows) * limits_.multiprocessors; }

  int unqueued_warps() const {
    if (p_.source != SourceKind::kPlain) return local() ? kUnqueuedWarps : kUnqueuedExpertWarps;
    const bool widens = p_.float_residual || p_.full_options.wide_norm;
    return widens && call_.element_bytes() == 2 ? kUnqueuedWideningWarps : kUnqueuedWarps;
  }

  // The same kernel in two blocks a row, where that is faster and as many rows run at once.
  Fit halved(const Fit& whole) const {
    const bool large = whole.cluster == 1 && whole.threads >= kHalvedWarps * kWarpThreads;
    const bool plain =
        p_.source == SourceKind::kPlain && !call_.exchange->staging && !call_.exchange->fp8_wire;
    if (!large || !plain || !p_.options.norm || streams()) return whole;
    const Fit f = fit({whole.kernel->key.vectors, 2});
    const bool enough = f.teams >= std::min<int64_t>(whole.teams, p_.total_rows);
    return enough && f.kernel == whole.kernel ? f : whole;
  }

  // As with wide rows, one vector a thread wins a race against latency, and more win a stream.
  Fit best_narrow() const {
    const int vectors = p_.columns / call_.values_per_word();
    // While each row can have a multiprocessor, it is better off with a second warp.
    if (vectors > kWarpThreads && p_.total_rows <= limits_.multiprocessors) return {};
    const int64_t warps = int64_t(p_.total_rows) * vectors / kWarpThreads;
    const bool few = warps <= int64_t(limits_.multiprocessors) * kThinNarrowWarps;
    for (int each : {few ? 1 : 2, 2, kMostVectors}) {
      if (Fit f = narrow(each); f.teams) return f;
    }
    return {};
  }

  Fit narrow(int vectors) const {
    const Kernel* kernel = candidates_.best(vectors, Rows::kNarrow);
    if (!kernel || !p_.options.norm) return {};
    const uint32_t word = call_.values_per_word();
    // Lanes store float32 in pairs, and values that share a scale must lie side by side in them.
    uint32_t lanes = std::max(2u, std::bit_ceil(ceil_div(uint32_t(p_.columns), word * vectors)));
    if (p_.out_scales.data && p_.scale_scope == ScaleScope::kLanes) {
      lanes = std::max(lanes, p_.full_options.quant_block / word);
    }
    if (lanes > kWarp) return {};
    const int64_t threads = round_up(int64_t(p_.total_rows) * lanes, kWarpThreads);
    return {.kernel = kernel,
            .threads = int(std::min<int64_t>(threads, kernel->max_threads)),
            .lanes = int(lanes),
            .teams = kLocalPieceRows};
  }

  // Over how many multiprocessors a row of this many warps spreads, if each block is to have one of
  // its own and about a warp for each scheduler.
  int widest_spread(int warps) const {
    int spread = limits_.clusters ? kMaxCluster : 1;
    for (; spread > 1; spread /= 2) {
      // A spread is too thin if this many blocks have a scheduler for every warp.
      const int fewer = call_.exchange->low_latency ? spread / 2 : spread - 1;
      const bool thin = warps <= kSchedulers * fewer;
      // The largest clusters cannot all be placed apart on a GPU that they nearly fill.
      const int room = local() && spread == kMaxCluster
                           ? placeable_blocks(limits_.multiprocessors, spread)
                           : limits_.multiprocessors;
      if (!thin && int64_t(p_.total_rows) * spread <= room) break;
    }
    return spread;
  }

  Fit smallest_cluster(int vectors, int least_cluster, int64_t least_teams) const {
    for (int cluster = least_cluster; cluster <= kMaxCluster; cluster *= 2) {
      if (Fit f = fit({vectors, cluster}); f.teams >= least_teams) return f;
    }
    return {};
  }

  // The teams of a one-row kernel that leave the busiest multiprocessor the fewest threads.
  Fit most_even(int vectors) const {
    Fit best;
    int64_t least = INT64_MAX;
    for (int cluster = 1; cluster <= kMaxCluster; cluster *= 2) {
      const Fit f = fit({vectors, cluster}, Rows::kOne);
      if (f.teams < p_.total_rows || f.kernel->key.rows != Rows::kOne) continue;
      if (best.teams && f.threads < kSchedulers * kWarpThreads) break;
      const int64_t blocks = ceil_div(int64_t(p_.total_rows) * cluster, limits_.multiprocessors);
      if (blocks * f.threads > least) continue;
      best = f;
      least = blocks * f.threads;
    }
    return best;
  }

  Fit fit(Shape shape, Rows rows) const {
    const bool general = rows == Rows::kGeneral;
    Fit f{.kernel = candidates_.best(shape.vectors, rows), .cluster = shape.cluster};
    if (!f.kernel) return f;
    const int row_threads = ceil_div(p_.columns, call_.values_per_word() * shape.vectors);
    f.threads = general ? kGeneralVectors / shape.vectors
                        : round_up(ceil_div(row_threads, shape.cluster), kWarpThreads);
    const bool may_cluster = limits_.clusters && !call_.exchange->sharded;
    if (f.threads > f.kernel->max_threads || (shape.cluster > 1 && !may_cluster)) return f;
    if (local()) {
      f.teams = kLocalPieceRows;
    } else {
      const int each =
          general ? 1 : std::min(limits_.blocks_each, f.kernel->resident_threads / f.threads);
      const int blocks = std::min(kMaxBlocks, limits_.multiprocessors * each);
      f.teams = placeable_blocks(blocks, shape.cluster) / shape.cluster;
    }
    if (general && p_.options.norm && p_.columns > kSharedRowColumns) {
      f.teams = std::min<int64_t>(f.teams, call_.scratch_rows);
    }
    return f;
  }

  const Call& call_;
  const Params& p_;
  const Limits& limits_;
  const Candidates candidates_;
};

}  // namespace

// Short rows spread a small array over many multiprocessors, and long ones amortise a row's waits.
int64_t flat_columns(const Call& call, const Limits& limits) {
  const int word = call.values_per_word();
  int64_t vectors = kGeneralVectors;
  // A ragged array takes the general kernel, whose block is no smaller for a shorter row.
  const int64_t fewest = call.elements % word         ? kGeneralVectors
                         : call.exchange->low_latency ? kShortestLowLatencyFlatVectors
                                                      : kShortestFlatVectors;
  const int wanted_rows = kFlatRowsEach * limits.multiprocessors;
  while (vectors > fewest && call.elements < vectors * word * wanted_rows) vectors /= 2;
  return std::min(vectors * word, call.elements);
}

// As for one array, but no row is much longer than the usual leaf.
int64_t leaf_columns(const Call& call, const Limits& limits) {
  const int word = call.values_per_word();
  int64_t elements = 0, vectors = kGeneralVectors;
  for (const Leaf& leaf : call.leaves) elements += leaf.columns;
  const int64_t rows =
      std::max<int64_t>(call.leaves.size(), kFlatRowsEach * limits.multiprocessors);
  while (vectors > kShortestLowLatencyFlatVectors && elements < vectors * word * rows) vectors /= 2;
  return vectors * word;
}

Fit fit_call(const Call& call, const Params& p, const Limits& limits, std::optional<Shape> shape) {
  const Chooser chooser(call, p, limits);
  if (call.pass == Pass::kBackward) return chooser.backward();
  if (!call.leaves.empty()) return chooser.leaves();
  return shape ? chooser.fit(*shape) : chooser.best();
}

}  // namespace car
