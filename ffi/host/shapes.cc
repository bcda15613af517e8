#include "host/shapes.h"

#include <algorithm>
#include <array>
#include <bit>

#include "shared/pipeline.h"
#include "shared/workspace_layout.h"

namespace car {
namespace {

constexpr int kWarpThreads = kWarp;
constexpr int kGeneralVectors = kWarp * kWarp;  // that a general kernel's block covers at a time
constexpr int kMostVectors = 4;
// So many threads have 128 registers each, which is enough for any call.
constexpr int kMostThreads = 512;
constexpr int kNarrowThreads = 128;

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
// In an exchange that holds up to this many rows a multiprocessor.
constexpr int kMostHalvedRows = 16;
// Fewer blocks than this cannot ask for a prefetch as fast as the memory delivers it.
constexpr int kPrefetchingBlocks = 32;
// Narrow rows take a vector a thread up to this many warps a multiprocessor.
constexpr int kThinNarrowWarps = 32;
// From this many rows a multiprocessor, a norm is bound by throughput and not by latency.
constexpr int kStreamRows = 7;
// Every supported multiprocessor holds this many blocks.
constexpr int kMostBackwardBlocks = 16;
// A pipeline's reads and totals, which fit the shared memory of every supported GPU.
constexpr int kPipelineBytes = 96 << 10;
// It reads so many rows ahead, or so many bytes of shorter ones.
constexpr int kUsualDepth = 6, kReadAheadBytes = 80 << 10, kMostDepth = 10;
// Two teams each must leave room in the workspace for so many multiprocessors.
constexpr int kFewestPairedPipelines = 20;
// A multiprocessor's step. Less needs less of the workspace, and more hides a longer signal.
constexpr int kStepRows = 8, kStepBytes = 128 << 10;
// Narrow rows need several blocks to fill a multiprocessor.
constexpr int kMostPipelinesEach = 4;
// A flat array's rows are halved until each multiprocessor has this many,
constexpr int kFlatRowsEach = 2;
// but not below a vector for each thread of a block that does not queue.
constexpr int kShortestFlatVectors = kUnqueuedWarps * kWarpThreads;
constexpr int kShortestLowLatencyFlatVectors = kSchedulers * kWarpThreads;

// Multiprocessors come in pairs. A larger cluster needs neighbours, which leaves some unused.
int placeable_blocks(int blocks, int cluster) { return cluster > 2 ? blocks * 3 / 4 : blocks; }

// Vectors for each thread that suit any call.
int usual_vectors(const Call& call) {
  return call.exchange->fp8_wire ? kPacketValues / kWarpThreads / call.values_per_word() : 2;
}

// With no arithmetic to hide, half a multiprocessor's threads move rows as fast as all. Its rings
// are then half as long, and those of many ranks are more likely to stay in the cache. A gather,
// which stores each row many times, is slower so.
bool has_short_rounds(const Call& call) {
  const Spec& s = call.spec;
  return s.world >= 4 && s.halves != Halves::kGather && !s.norm && !s.program;
}

std::array<const Tensor*, 11> tensors_of_words(const Params& p) {
  return {&p.x,          &p.residual,       &p.weight,       &p.bias,
          &p.pre_weight, &p.experts.shared, &p.out_residual, &p.out_norm,
          &p.norm_bias,  &p.norm_input,     &p.experts.bias};
}

class Chooser {
 public:
  Chooser(const Call& call, const Limits& limits)
      : call_(call), p_(call.params), spec_(call.spec), limits_(limits) {}

  // A one-row kernel is taken where every row can have a team of its own.
  Fit fit(Shape shape) const {
    if (shape.general) return fit(shape, Rows::kGeneral);
    if (shape.narrow) return narrow(shape.vectors);
    const bool pipelines = !local() && !call_.exchange->low_latency;
    if (pipelines || (shape.looping && !local())) return fit(shape, Rows::kMany);
    const Fit straight = fit(shape, Rows::kOne);
    return local() || straight.teams >= p_.total_rows ? straight : fit(shape, Rows::kMany);
  }

  Fit best() const {
    const Fit general = fit({usual_vectors(call_), 1}, Rows::kGeneral);
    if (!has_whole_words(call_) || spec_.scale_scope() == ScaleScope::kAny) {
      return general;
    }
    if (Fit f = best_narrow(); f.teams) return f;
    const int64_t rows = p_.total_rows;
    const int warps = ceil_div(spec_.columns, call_.values_per_word() * kWarpThreads);
    const int spread = widest_spread(warps);

    // Once warps queue for a multiprocessor, fewer and wider ones have less to issue in all.
    const int unqueued = unqueued_warps();
    if (call_.exchange->low_latency && warps > unqueued * spread) {
      if (Fit f = most_even(2); f.teams) return f;
      // This has room for two rows on a multiprocessor at once.
      if (Fit f = most_even(kMostVectors); f.teams && spec_.world == 2) return f;
    }
    // With more vectors a thread, the norm's weight is loaded late, and would wait for the
    // prefetch.
    if (local() && !call_.next_weight.empty()) {
      const int sharing = std::min({ceil_div(kPrefetchingBlocks, rows), warps / 2, kMaxCluster});
      const int cluster = std::bit_ceil(unsigned(std::max(ceil_div(warps, unqueued), sharing)));
      if (Fit f = smallest_cluster(1, std::max(spread, cluster), rows); f.teams) return f;
    }
    // Few rows are a race against latency, which one vector a thread wins.
    if (local() ? rows <= limits_.multiprocessors && warps <= unqueued * spread
                : call_.exchange->low_latency) {
      if (Fit f = smallest_cluster(1, spread, rows); f.teams) return halved(f);
    }
    // Many rows are a stream, in which more vectors a thread mean fewer instructions a byte.
    if (local() && streams() && warps > kMostVectors && spec_.is_light()) {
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
  Fit with_totals() const {
    if (!has_whole_words(call_)) return {};
    Fit f = fit({usual_vectors(call_), 1}, Rows::kMany);
    if (!f.teams) return f;
    if (local()) {
      f.teams =
          limits_.multiprocessors * std::clamp(f.resident / f.threads, 1, kMostBackwardBlocks);
    }
    if (spec_.totals) f.teams = std::min<int64_t>(f.teams, call_.scratch_rows);
    f.teams = ceil_div(int64_t(p_.total_rows), ceil_div(int64_t(p_.total_rows), f.teams));
    return f;
  }

  Fit pipeline() const {
    const bool takes = has_whole_words(call_) && spec_.scale_scope() != ScaleScope::kAny &&
                       !experts() && !call_.first.rows && !call_.next.rows;
    const int row_vectors = spec_.columns / call_.values_per_word();
    if (!takes || row_vectors > kGeneralVectors) return {};
    const bool is_long = row_vectors > kGeneralVectors / 2;
    // With its signallers, a full multiprocessor leaves each thread 96 registers.
    if (spec_.operand_words() > 6 || spec_.totals) {
      return pipeline_of(row_vectors, is_long ? kMostVectors : 2, kMostThreads / 2);
    }
    // A team alternates between computing and storing, so a second one fills the gaps. Two long
    // rows fit a multiprocessor only with four vectors a thread.
    const bool light = spec_.is_light() && !spec_.subtract_mean && spec_.bias == Stored::kAbsent;
    if (is_long && light && (spec_.norm || spec_.program)) {
      const Fit paired = pipeline_of(row_vectors, kMostVectors, kMostThreads);
      const int wanted = 2 * std::min(limits_.multiprocessors, kFewestPairedPipelines);
      if (paired.teams >= wanted) return paired;
    }
    return pipeline_of(row_vectors, 2,
                       kMostThreads / (has_short_rounds(call_) && !is_long ? 2 : 1));
  }

  Fit leaves() const {
    if (!call_.exchange->squares) return fit({usual_vectors(call_), 1}, Rows::kLeaves);
    // A warp takes a row, and the warps spread over all multiprocessors.
    const int blocks = std::min(kMaxBlocks, limits_.multiprocessors);
    const int warps = std::bit_ceil(
        std::min<uint32_t>(ceil_div(p_.total_rows, blocks), kMostThreads / kWarpThreads));
    return {.rows = Rows::kLeaves,
            .vectors = kMostVectors,
            .resident = kMostThreads,
            .threads = warps * kWarpThreads,
            .lanes = kWarpThreads,
            .teams = blocks * warps};
  }

 private:
  bool local() const { return call_.exchange->local; }
  bool experts() const { return spec_.source != SourceKind::kPlain; }
  bool streams() const { return p_.total_rows >= int64_t(kStreamRows) * limits_.multiprocessors; }

  Fit pipeline_of(int row_vectors, int vectors, int most_threads) const {
    Spec s = spec_;
    s.vectors = vectors;
    s.threads = round_up(ceil_div(row_vectors, vectors), kWarpThreads);
    int bundle = std::min(most_threads / s.threads, kMostPipelinesEach);
    const int bytes = bundle * s.threads * vectors * kWordBytes;
    const int depth = std::clamp(kReadAheadBytes / bytes, kUsualDepth, kMostDepth);
    s.depth = std::min(kPipelineBytes / bytes - s.total_words(), depth);
    s.step = std::max(1, std::min(kStepRows, kStepBytes / bytes) / s.world);
    const int64_t room = 2 * int64_t(p_.peers.staging_bytes);
    const int64_t most =
        std::min<int64_t>({limits_.multiprocessors * bundle, kMaxFlags / s.world,
                           s.totals ? std::min(call_.scratch_rows, kMaxBlocks) : kMaxBlocks,
                           room / Pipeline(s).block_bytes()});
    bundle = std::clamp<int64_t>(most, 1, bundle);
    return {.vectors = vectors,
            .resident = bundle * s.threads,
            .threads = s.threads,
            .depth = s.depth,
            .step = s.step,
            .bundle = bundle,
            .teams = most - most % bundle};
  }

  int unqueued_warps() const {
    if (spec_.source != SourceKind::kPlain) return local() ? kUnqueuedWarps : kUnqueuedExpertWarps;
    const bool widens = spec_.residual == Stored::kWider || spec_.wide_norm;
    return widens && call_.element_bytes() == 2 ? kUnqueuedWideningWarps : kUnqueuedWarps;
  }

  // The same kernel in two blocks a row, where that is faster and as many rows run at once.
  Fit halved(const Fit& whole) const {
    const bool large = whole.cluster == 1 && whole.threads >= kHalvedWarps * kWarpThreads;
    const bool plain =
        spec_.source == SourceKind::kPlain && !call_.exchange->staging && !call_.exchange->fp8_wire;
    if (!large || !plain || !spec_.norm) return whole;
    const bool many = p_.total_rows > int64_t(kMostHalvedRows) * limits_.multiprocessors;
    if (local() ? streams() : many) return whole;
    const Fit f = fit({whole.vectors, 2});
    const bool enough = f.teams >= std::min<int64_t>(whole.teams, p_.total_rows);
    return enough && f.rows == whole.rows ? f : whole;
  }

  // As with wide rows, one vector a thread wins a race against latency, and more win a stream.
  Fit best_narrow() const {
    const int vectors = spec_.columns / call_.values_per_word();
    // While each row can have a multiprocessor, it is better off with a second warp.
    if (vectors > kWarpThreads && p_.total_rows <= limits_.multiprocessors) return {};
    const int64_t warps = int64_t(p_.total_rows) * vectors / kWarpThreads;
    const bool few = warps <= int64_t(limits_.multiprocessors) * kThinNarrowWarps;
    const int most = call_.element_bytes() == 4 && spec_.is_light() ? kMostVectors : 2;
    for (int each : {few ? 1 : 2, 2, most}) {
      if (Fit f = narrow(each); f.teams) return f;
    }
    return {};
  }

  Fit narrow(int vectors) const {
    // An expert source has a whole warp fetch each row's terms.
    if (!local() || experts() || !(spec_.norm || spec_.program)) return {};
    const uint32_t word = call_.values_per_word();
    // Lanes store float32 in pairs, and values that share a scale must lie side by side in them.
    uint32_t lanes = std::max(2u, std::bit_ceil(ceil_div(uint32_t(spec_.columns), word * vectors)));
    if (spec_.has_scales() && spec_.scale_scope() == ScaleScope::kLanes) {
      lanes = std::max(lanes, spec_.quant_block / word);
    }
    lanes = std::max(lanes, spec_.widest_group / word);
    if (lanes > kWarp) return {};
    const uint64_t threads = std::bit_ceil(uint64_t(p_.total_rows) * lanes);
    return {.rows = Rows::kNarrow,
            .vectors = vectors,
            .resident = resident(vectors, Rows::kNarrow),
            .threads = int(std::clamp<uint64_t>(threads, kWarp, kNarrowThreads)),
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
      if (f.teams < p_.total_rows) continue;
      // A block should have two vectors for each lane of each scheduler.
      const int held = f.threads * (experts() ? 2 : vectors);
      if (best.teams && held < 2 * kSchedulers * kWarpThreads) break;
      const int64_t blocks = ceil_div(int64_t(p_.total_rows) * cluster, limits_.multiprocessors);
      // Of equals, a smaller cluster has the shorter reduction. A larger one loads long parts
      // sooner.
      const bool splits = experts() || vectors > 2 || best.threads >= kHalvedWarps * kWarpThreads;
      if (blocks * f.threads > least - !splits) continue;
      best = f;
      least = blocks * f.threads;
    }
    return best;
  }

  // The threads that are to fit a multiprocessor, which caps the registers of each. Rows that wait
  // for no peer gain from more of them, as long as a thread's values fit without spilling.
  int resident(int vectors, Rows rows) const {
    if (!local() || rows == Rows::kGeneral) return kMostThreads;
    if (spec_.backward) return 2 * kMostThreads;
    const bool plain =
        spec_.quant <= Quant::kFp8 && !spec_.subtract_mean && !spec_.program && spec_.is_light();
    if (vectors == 1) return rows == Rows::kNarrow && plain ? 1280 : kMostThreads;
    if (vectors == 2) return !experts() && spec_.operand_words() <= 6 ? 1024 : kMostThreads;
    return spec_.is_light() ? 768 : kMostThreads;
  }

  Fit fit(Shape shape, Rows rows) const {
    const bool general = rows == Rows::kGeneral;
    Fit f{.rows = rows,
          .vectors = shape.vectors,
          .resident = shape.resident ? shape.resident : resident(shape.vectors, rows),
          .cluster = shape.cluster};
    // Packets have one layout.
    if (call_.exchange->fp8_wire && shape.vectors != usual_vectors(call_)) return f;
    const int row_threads = ceil_div(spec_.columns, call_.values_per_word() * shape.vectors);
    f.threads = general ? kGeneralVectors / shape.vectors
                        : round_up(ceil_div(row_threads, shape.cluster), kWarpThreads);
    const bool may_cluster = limits_.clusters && !call_.exchange->sharded;
    const int most = spec_.backward ? f.resident : kMostThreads / (shape.vectors == 4 ? 2 : 1);
    if (f.threads > most || (shape.cluster > 1 && !may_cluster)) return f;
    if (local()) {
      f.teams = kLocalPieceRows;
    } else {
      const int each = general ? 1 : std::min(limits_.blocks_each, f.resident / f.threads);
      const int flagged = call_.exchange->staging ? kMaxFlags / spec_.world : kMaxBlocks;
      const int blocks = std::min({kMaxBlocks, flagged, limits_.multiprocessors * each});
      f.teams = placeable_blocks(blocks, shape.cluster) / shape.cluster;
    }
    if (general && spec_.norm && spec_.columns > kSharedRowColumns) {
      f.teams = std::min<int64_t>(f.teams, call_.scratch_rows);
    }
    return f;
  }

  const Call& call_;
  const Params& p_;
  const Spec& spec_;
  const Limits& limits_;
};

}  // namespace

bool has_whole_words(const Call& call) {
  uint64_t strides = 0;
  for (const Tensor* t : tensors_of_words(call.params)) strides |= t->rank_stride;
  const int ends = call.spec.columns | call.params.last_columns;
  return strides % kWordBytes == 0 && ends % call.values_per_word() == 0;
}

bool is_aligned(const Params& p) {
  uintptr_t starts = uintptr_t(p.out_quant.data);
  for (const Tensor* t : tensors_of_words(p)) starts |= uintptr_t(t->data);
  return starts % kWordBytes == 0;
}

// Short rows spread a small array over many multiprocessors, and long ones amortise a row's waits.
int64_t flat_columns(const Call& call, const Limits& limits) {
  const int word = call.values_per_word();
  int64_t vectors = kGeneralVectors / (call.exchange->pipelined && has_short_rounds(call) ? 2 : 1);
  // A ragged array takes the general kernel, whose block is no smaller for a shorter row.
  const int64_t fewest = call.elements % word         ? kGeneralVectors
                         : call.exchange->low_latency ? kShortestLowLatencyFlatVectors
                                                      : kShortestFlatVectors;
  const int wanted_rows = kFlatRowsEach * limits.multiprocessors;
  while (!call.exchange->pipelined && vectors > fewest &&
         call.elements < vectors * word * wanted_rows)
    vectors /= 2;
  // Only powers of two, so that arrays of all sizes share a few kernels.
  while (vectors > kWarpThreads && 2 * call.elements <= vectors * word) vectors /= 2;
  return vectors * word;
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

Fit fit_call(const Call& call, const Limits& limits, std::optional<Shape> shape) {
  const Chooser chooser(call, limits);
  if (!call.leaves.empty()) return chooser.leaves();
  if (call.exchange->pipelined) return chooser.pipeline();
  if (call.spec.backward || call.spec.totals) return chooser.with_totals();
  return shape ? chooser.fit(*shape) : chooser.best();
}

}  // namespace car
