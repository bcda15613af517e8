#include "launch.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <stdexcept>
#include <string>

#include "workspace_layout.h"

namespace car {
namespace {

constexpr int kWarpThreads = kWarp;
constexpr int kGeneralVectors = kWarp * kWarp;  // that a general kernel's block covers at a time
constexpr int kMostVectors = 4;
constexpr int kLocalPieceRows = 1 << 27;

int values_per_word(const Call& call) { return kWordBytes / element_bytes(call.dtype); }

bool is_sharded(ExchangeKind e) {
  return e == ExchangeKind::kSharded || e == ExchangeKind::kShardedFp8;
}

bool is_fp8(ExchangeKind e) {
  return e == ExchangeKind::kFp8Wire || e == ExchangeKind::kShardedFp8;
}

bool has_owners(ExchangeKind e) {
  return e != ExchangeKind::kNone && e != ExchangeKind::kOneShot && e != ExchangeKind::kOneShotPull;
}

// Vectors for each thread in the kernels that every exchange has.
int usual_vectors(const Call& call) {
  return is_fp8(call.exchange) ? kPacketValues / kWarpThreads / values_per_word(call) : 2;
}

// The kernels that can run a call, and the most specialised of each shape, which the table lists
// last.
class Candidates {
 public:
  explicit Candidates(const Call& call) {
    const Params& p = call.params;
    const bool rare = call.dtype == Dtype::kFloat32 || p.bias.data || p.pre_weight.data ||
                      p.float_residual || p.float_weight || p.quant == Quant::kDynamicFp8 ||
                      p.peers.multicast;
    const bool blocks = p.quant == Quant::kNvFp4 || p.quant == Quant::kMxFp8;
    const unsigned needed = (rare ? kRare : kSlim) | (blocks ? kBlockScales : kSlim) |
                            (p.source == SourceKind::kExpertSum ? kExpertSum : kSlim) |
                            (p.source == SourceKind::kExpertGather ? kExpertGather : kSlim);
    for (const Kernel& kernel : kernel_table()) {
      const KernelKey& key = kernel.key;
      if (key.exchange != call.exchange || key.dtype != call.dtype || needed & ~key.features ||
          (key.features != kFull && (key.features ^ needed) & (kExpertSum | kExpertGather)) ||
          (key.world && uint32_t(key.world) != p.peers.world)) {
        continue;
      }
      // A kernel for many rows also takes one a team.
      best_[key.vectors][int(key.rows)] = &kernel;
      if (key.rows == Rows::kMany) best_[key.vectors][int(Rows::kOne)] = &kernel;
    }
  }

  const Kernel* best(int vectors, Rows rows) const { return best_[vectors][int(rows)]; }

 private:
  const Kernel* best_[kMostVectors + 1][3] = {};
};

bool is_aligned(const Params& p, int values_per_word) {
  uint64_t bits = 0;
  for (const Tensor* t : {&p.x, &p.residual, &p.weight, &p.bias, &p.pre_weight, &p.experts.shared,
                          &p.out_residual, &p.out_norm}) {
    bits |= reinterpret_cast<uintptr_t>(t->data) | t->rank_stride;
  }
  bits |= reinterpret_cast<uintptr_t>(p.out_quant.data);
  return bits % kWordBytes == 0 && (p.columns | p.last_columns) % values_per_word == 0;
}

// Short rows spread a small array over many multiprocessors, and long ones amortise a row's waits.
int64_t flat_columns(const Call& call, const Limits& limits) {
  const int word = values_per_word(call);
  const bool one_shot = call.exchange == ExchangeKind::kOneShot;
  int64_t vectors = kGeneralVectors;
  const int64_t fewest = call.elements % word ? vectors : one_shot ? 128 : 256;
  while (vectors > fewest && call.elements < vectors * word * limits.multiprocessors * 2) {
    vectors /= 2;
  }
  return std::min(vectors * word, call.elements);
}

void set_rows(Params& p, const Call& call, const Limits& limits) {
  const int64_t columns = call.columns ? call.columns : flat_columns(call, limits);
  const int64_t rows = ceil_div(call.elements, columns);
  if (rows > INT32_MAX - kMaxWorld) throw std::invalid_argument("x has over 2^31 rows");
  p.columns = columns;
  p.total_rows = rows;
  p.last_columns = call.elements - (rows - 1) * columns;
  p.inverse_columns = 1.0 / columns;
  p.shard_rows = ceil_div(rows, std::max(p.peers.world, 1u));
  p.scale_blocks = p.quant_block ? ceil_div(p.columns, p.quant_block) : 0;
  p.scale_scope = ScaleScope::kLanes;
  const uint32_t word = values_per_word(call), block = p.quant_block;
  const bool in_lanes = std::has_single_bit(block) && block >= word && block <= word * kWarp;
  if (p.quant == Quant::kDynamicFp8 && !in_lanes) {
    p.scale_scope = p.scale_blocks == 1 ? ScaleScope::kRow : ScaleScope::kAny;
  }
}

// A kernel and the blocks that it needs for one row.
struct Fit {
  const Kernel* kernel = nullptr;
  int threads = 0, cluster = 1;
  int64_t teams = 0;  // that may run at once; 0 if this does not fit
};

class Chooser {
 public:
  Chooser(const Call& call, const Params& p, const Limits& limits)
      : call_(call), p_(p), limits_(limits), candidates_(call) {}

  // A one-row kernel is taken where every row can have a team of its own.
  Fit fit(Shape shape) const {
    const Fit straight = fit(shape, Rows::kOne);
    return local() || straight.teams >= p_.total_rows ? straight : fit(shape, Rows::kMany);
  }

  Fit best() const {
    const Fit general = fit({usual_vectors(call_), 1}, Rows::kGeneral);
    if (!is_aligned(p_, values_per_word(call_)) || p_.scale_scope == ScaleScope::kAny)
      return general;
    const bool one_shot = call_.exchange == ExchangeKind::kOneShot;
    const int64_t rows = p_.total_rows;
    const int warps = ceil_div(p_.columns, values_per_word(call_) * kWarpThreads);

    // Few rows are a race against latency: one vector a thread, and four warps a multiprocessor.
    int spread = limits_.clusters ? kMaxCluster : 1;
    auto is_thin = [&] { return one_shot ? warps <= 2 * spread : warps < 4 * spread - 3; };
    while (spread > 1 && (is_thin() || rows * spread > limits_.multiprocessors)) spread /= 2;
    // Once warps queue for a multiprocessor, fewer and wider ones have less to issue in all.
    if (one_shot && warps > (p_.source == SourceKind::kPlain ? 8 : 4) * spread) {
      for (int vectors : {2, kMostVectors}) {
        if (Fit f = most_even(vectors); f.teams) return f;
      }
    }
    if (!local() || (rows <= limits_.multiprocessors && warps <= 8 * spread)) {
      if (Fit f = smallest_cluster(1, spread, rows); f.teams) return f;
    }
    // Many rows are a stream, in which more vectors a thread mean fewer instructions a byte.
    if (local() && rows >= 8 * limits_.multiprocessors) {
      if (Fit f = smallest_cluster(kMostVectors, 1, 1); f.teams) return f;
    }
    if (spread > 1) {
      if (Fit f = smallest_cluster(usual_vectors(call_), spread, rows); f.teams) return f;
    }
    const Fit usual = smallest_cluster(usual_vectors(call_), 1, 1);
    return usual.teams ? usual : general;
  }

 private:
  bool local() const { return call_.exchange == ExchangeKind::kNone; }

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
      if (best.teams && f.threads < 4 * kWarpThreads) break;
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
    const int row_threads = ceil_div(p_.columns, values_per_word(call_) * shape.vectors);
    f.threads = general ? kGeneralVectors / shape.vectors
                        : round_up(ceil_div(row_threads, shape.cluster), kWarpThreads);
    const bool may_cluster = limits_.clusters && !is_sharded(call_.exchange);
    if (f.threads > f.kernel->max_threads || (shape.cluster > 1 && !may_cluster)) return f;
    if (local()) {
      f.teams = kLocalPieceRows;
    } else {
      const int each =
          general ? 1 : std::min(limits_.blocks_each, f.kernel->resident_threads / f.threads);
      const int blocks = std::min(kMaxBlocks, limits_.multiprocessors * each);
      // Multiprocessors come in pairs. A larger cluster needs neighbours, which leaves some unused.
      f.teams = (shape.cluster > 2 ? blocks * 3 / 4 : blocks) / shape.cluster;
    }
    if (general && p_.norm && p_.columns > kSharedRowColumns) {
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

void set_islands(Peers& peers, uint32_t second_island) {
  peers.island_size = second_island ? peers.world / 2 : peers.world;
  int slot = 0;
  for (uint32_t island : {0, 1}) {
    for (uint32_t rank = 0; rank < peers.world; ++rank) {
      if ((second_island >> rank & 1) != island) continue;
      peers.island_slot[rank] = slot;
      peers.by_island[slot++] = rank;
    }
  }
}

Launch::Launch(const Call& call, const Limits& limits, std::optional<Shape> shape)
    : params_(call.params) {
  Params& p = params_;
  set_rows(p, call, limits);
  const Chooser chooser(call, p, limits);
  const Fit chosen = shape ? chooser.fit(*shape) : chooser.best();
  if (!chosen.teams) throw std::invalid_argument("no kernel fits this call");
  kernel_ = chosen.kernel;
  p.dependent_launch = limits.dependent_launch;
  p.cluster_shift = std::countr_zero(unsigned(chosen.cluster));
  slots_per_row_ = is_sharded(call.exchange) ? p.peers.world : 1;
  slots_ = round_up(int64_t(p.total_rows), slots_per_row_);
  const int vectors = ceil_div(p.columns, values_per_word(call));
  cut_into_pieces(call, round_up(vectors, kernel_->key.vectors * kWarpThreads));

  int teams = std::min<int64_t>(chosen.teams, piece_slots_);
  if (has_owners(call.exchange) && teams < piece_slots_) {
    // Then each team's rows take their owners in turn, and every team has as much to add.
    while (std::gcd(teams, int(p.peers.world)) != 1) --teams;
  }
  const bool stashes =
      kernel_->key.rows == Rows::kGeneral && p.norm && p.columns <= kSharedRowColumns;
  grid_ = {
      .blocks = teams * chosen.cluster,
      .ranks = call.ranks,
      .threads = chosen.threads,
      .cluster = chosen.cluster,
      .shared_bytes = stashes ? round_up(p.columns, 8) * int(sizeof(float)) : 0,
      .dependent_launch = limits.dependent_launch,
  };
  if (call.exchange != ExchangeKind::kNone) take_fingerprint(call);
}

void Launch::cut_into_pieces(const Call& call, int row_vectors) {
  Peers& peers = params_.peers;
  const ExchangeKind exchange = call.exchange;
  int64_t most = kLocalPieceRows, unit = 1;
  if (exchange != ExchangeKind::kNone) {
    peers.lamport_bytes = lamport_bytes(peers.workspace_bytes);
    peers.staging_bytes = staging_bytes(peers.workspace_bytes);
    const int64_t row = is_fp8(exchange)
                            ? int64_t(ceil_div(params_.columns, kPacketValues)) * kPacketBytes
                            : int64_t(row_vectors) * kWordBytes;
    const int words = RecordSections(params_, element_bytes(call.dtype)).words();
    const int64_t record = round_up(int64_t(words) * kWordBytes, 128);
    int64_t slot_bytes = 2 * row;  // the room that a slot takes in the Lamport buffer
    if (exchange == ExchangeKind::kOneShot) slot_bytes = peers.world * row;
    if (is_sharded(exchange)) slot_bytes = row + record;
    if (exchange == ExchangeKind::kFp8Wire && peers.island_size != peers.world)
      slot_bytes = 3 * row;
    if (has_owners(exchange)) unit = peers.world;
    most = peers.lamport_bytes / slot_bytes / unit * unit;
    if (exchange == ExchangeKind::kOneShotPull || exchange == ExchangeKind::kSwitchTwoShot) {
      most = std::min(most, peers.staging_bytes / row / unit * unit);
    }
    if (most == 0) {
      throw std::invalid_argument("rows of " + std::to_string(params_.columns) +
                                  " columns do not fit the workspace; raise workspace_bytes");
    }
    peers.row_bytes = row;
    peers.record_bytes = record;
  }
  const int64_t even = round_up(ceil_div(slots_, ceil_div(slots_, most)), unit);
  peers.area_bytes = even * peers.row_bytes;
  piece_slots_ = std::min(even, slots_);
}

void Launch::take_fingerprint(const Call& call) {
  const Params& p = params_;
  uint64_t hash = call.identity;
  auto mix = [&](auto... values) {
    ((hash = (std::rotl(hash, 29) ^ uint64_t(values)) * 0x9E3779B97F4A7C15), ...);
  };
  mix(call.exchange, call.dtype, call.elements, p.columns, p.peers.world, p.peers.multicast);
  mix(kernel_->key.vectors, grid_.blocks, grid_.threads, grid_.cluster, piece_slots_);
  params_.peers.fingerprint = hash >> 32;
}

void Launch::run(void* stream) const {
  Params p = params_;
  runtime::Grid grid = grid_;
  for (int64_t first = 0; first < slots_; first += piece_slots_) {
    p.first_row = first / slots_per_row_;
    p.rows = std::min<int64_t>(piece_slots_, slots_ - first);
    grid.blocks = std::min<int64_t>(grid_.blocks, int64_t(p.rows) * grid.cluster);
    p.peers.epoch_share = (1 << kEpochShift) / grid.blocks;
    p.peers.epoch_remainder = (1 << kEpochShift) % grid.blocks;
    runtime::launch(*kernel_, grid, p, stream);
  }
}

}  // namespace car
