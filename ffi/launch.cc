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

bool is_lean(const Call& call) {
  const Params& p = call.params;
  return call.dtype != Dtype::kFloat32 && p.source == SourceKind::kPlain && !p.bias.data &&
         !p.pre_weight.data && !p.float_residual && !p.float_weight &&
         p.quant != Quant::kDynamicFp8 && !p.peers.multicast;
}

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

Fit fit(const Call& call, const Params& p, const Limits& limits, Shape shape, bool one_row) {
  const bool general = shape.vectors == 0, local = call.exchange == ExchangeKind::kNone;
  const int vectors = general ? usual_vectors(call) : shape.vectors;
  Fit found{.cluster = shape.cluster};
  for (const Kernel& kernel : kernel_table()) {
    const KernelKey& key = kernel.key;
    if (key.exchange != call.exchange || key.dtype != call.dtype || key.vectors != vectors ||
        key.general != general || (key.lean && !is_lean(call)) || (key.one_row && !one_row) ||
        (key.world && uint32_t(key.world) != p.peers.world)) {
      continue;
    }
    found.kernel = &kernel;  // the table lists the more specialised kernels later
  }
  if (!found.kernel) return found;
  const int row_threads = ceil_div(p.columns, values_per_word(call) * vectors);
  found.threads = general ? kGeneralVectors / vectors
                          : round_up(ceil_div(row_threads, shape.cluster), kWarpThreads);
  const bool may_cluster = limits.clusters && !is_sharded(call.exchange);
  if (found.threads > found.kernel->max_threads || (shape.cluster > 1 && !may_cluster))
    return found;
  if (local) {
    found.teams = kLocalPieceRows;
  } else {
    const int each = general ? 1 : std::min(8, found.kernel->resident_threads / found.threads);
    const int blocks = std::min(kMaxBlocks, limits.multiprocessors * each);
    // A cluster needs neighbouring multiprocessors, which leaves some unused.
    found.teams = shape.cluster > 1 ? blocks * 3 / 4 / shape.cluster : blocks;
  }
  if (general && p.norm && p.columns > kSharedRowColumns) {
    found.teams = std::min<int64_t>(found.teams, call.scratch_rows);
  }
  return found;
}

// A one-row kernel is taken where every row can have a team of its own.
Fit fit(const Call& call, const Params& p, const Limits& limits, Shape shape) {
  const Fit straight = fit(call, p, limits, shape, true);
  const bool local = call.exchange == ExchangeKind::kNone;
  if (local || (straight.kernel && straight.teams >= p.total_rows)) return straight;
  return fit(call, p, limits, shape, false);
}

Fit choose(const Call& call, const Params& p, const Limits& limits) {
  if (!is_aligned(p, values_per_word(call)) || p.scale_scope == ScaleScope::kAny) {
    return fit(call, p, limits, {0, 1});
  }
  const int64_t rows = p.total_rows;
  const int warps = ceil_div(p.columns, values_per_word(call) * kWarpThreads);

  // Few rows are a race against latency: one vector a thread, on as many multiprocessors as help.
  const bool local = call.exchange == ExchangeKind::kNone;
  if (!local || rows <= limits.multiprocessors) {
    int cluster = local || !limits.clusters ? 1 : kMaxCluster;
    while (cluster > 1 && (warps < 4 * cluster || rows * cluster > limits.multiprocessors)) {
      cluster /= 2;
    }
    for (; cluster <= kMaxCluster; cluster *= 2) {
      if (Fit f = fit(call, p, limits, {1, cluster}); f.teams >= rows) return f;
    }
  }
  for (int cluster = 1; cluster <= kMaxCluster; cluster *= 2) {
    if (Fit f = fit(call, p, limits, {usual_vectors(call), cluster}); f.teams) return f;
  }
  return fit(call, p, limits, {0, 1});
}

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
  const Fit chosen = shape ? fit(call, p, limits, *shape) : choose(call, p, limits);
  if (!chosen.teams) throw std::invalid_argument("no kernel fits this call");
  kernel_ = chosen.kernel;
  p.cluster_shift = std::countr_zero(unsigned(chosen.cluster));
  p.peers.lag = shape.value_or(Shape{}).lag;
  slots_per_row_ = is_sharded(call.exchange) ? p.peers.world : 1;
  slots_ = round_up(int64_t(p.total_rows), slots_per_row_);
  const int vectors = ceil_div(p.columns, values_per_word(call));
  cut_into_pieces(call, round_up(vectors, kernel_->key.vectors * kWarpThreads));

  int teams = std::min<int64_t>(chosen.teams, piece_slots_);
  if (has_owners(call.exchange) && teams < piece_slots_) {
    // Then each team's rows take their owners in turn, and every team has as much to add.
    while (std::gcd(teams, int(p.peers.world)) != 1) --teams;
  }
  const bool stashes = kernel_->key.general && p.norm && p.columns <= kSharedRowColumns;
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
  mix(kernel_->key.vectors, grid_.blocks, grid_.threads, grid_.cluster, piece_slots_, p.peers.lag);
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
