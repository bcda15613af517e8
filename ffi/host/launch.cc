#include "host/launch.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <stdexcept>
#include <string>

#include "shared/record_sections.h"
#include "shared/workspace_layout.h"

namespace car {
namespace {

constexpr int kCacheLineBytes = 128;
// Owners by warp share a few rows out evenly, but make every visit as long as an owner's. Tuned on
// Hopper, they win while a team has up to this many rows.
constexpr int kMostTurnsByWarp = 3;
// A kernel cannot end until most of its prefetch has arrived. These are tuned on Hopper to about
// what the memory, and one multiprocessor, deliver while the kernel runs anyway.
constexpr size_t kPrefetchBytes = 4 << 20, kPrefetchBlockBytes = 256 << 10;

uint64_t mixed(uint64_t hash, auto... values) {
  ((hash = (std::rotl(hash, 29) ^ uint64_t(values)) * 0x9E3779B97F4A7C15), ...);
  return hash;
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
  if (!p.run_rows) p.run_rows = p.shard_rows;
  p.scale_rows = p.halves == Halves::kScatter ? p.shard_rows : rows;
  const uint32_t word = call.values_per_word(), block = p.full_options.quant_block;
  p.scale_blocks = block ? ceil_div(p.columns, block) : 0;
  p.scale_scope = ScaleScope::kLanes;
  const bool in_lanes = std::has_single_bit(block) && block >= word && block <= word * kWarp;
  if (is_dynamic(p.options.quant) && !in_lanes) {
    p.scale_scope = p.scale_blocks == 1 ? ScaleScope::kRow : ScaleScope::kAny;
  }
  p.scale_shift = in_lanes ? std::countr_zero(block) : std::bit_width(uint64_t{kMaxColumns});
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
    : params_(call.params),
      first_(call.first, call.dtype, limits, false),
      next_(call.next, call.dtype, limits, true) {
  Params& p = params_;
  call.leaves.empty() ? set_rows(p, call, limits) : set_leaves(call, limits);
  const Fit chosen = fit_call(call, p, limits, shape);
  if (!chosen.teams) throw std::invalid_argument("no kernel fits this call");
  kernel_ = chosen.kernel;
  p.between_products = limits.dependent_launch && first_ && next_;
  p.cluster_shift = std::countr_zero(unsigned(chosen.cluster));
  if (chosen.lanes) {
    p.lane_shift = std::countr_zero(unsigned(chosen.lanes));
    teams_per_block_ = chosen.threads / chosen.lanes;
  }
  slots_per_row_ = call.exchange->sharded ? p.peers.world : 1;
  slots_ = round_up(int64_t(p.total_rows), slots_per_row_);
  const int vectors = ceil_div(p.columns, call.values_per_word());
  const int whole_warps = round_up(vectors, kernel_->key.vectors * int(kWarp));
  cut_into_pieces(call, call.exchange->squares ? 1 : whole_warps);

  int teams = std::min<int64_t>(chosen.teams, piece_slots_);
  const bool lean = call.exchange->owners_by_warp && kernel_->key.features != kFull && !leaves_;
  p.peers.owners_by_warp = lean && piece_slots_ <= int64_t(kMostTurnsByWarp) * teams;
  if (call.exchange->owners && !p.peers.owners_by_warp && teams < piece_slots_) {
    // Then each team's rows take their owners in turn, and every team has as much to add.
    while (std::gcd(teams, int(p.peers.world)) != 1) --teams;
  }
  const bool stashes =
      kernel_->key.rows == Rows::kGeneral && p.options.norm && p.columns <= kSharedRowColumns;
  grid_ = {
      .blocks = ceil_div(teams, teams_per_block_) * chosen.cluster,
      .ranks = call.ranks,
      .threads = chosen.threads,
      .cluster = chosen.cluster,
      .shared_bytes = stashes ? round_up(p.columns, 8) * int(sizeof(float)) : 0,
      .dependent_launch = limits.dependent_launch,
      .beside_product = bool(first_),
  };
  plan_prefetch(call.next_weight);
  if (call.pass == Pass::kBackward) plan_totals(call);
  if (!call.exchange->local) take_fingerprint(call);
  if (call.exchange->paired) set_pair(call);
}

void Launch::set_leaves(const Call& call, const Limits& limits) {
  const bool norms = call.exchange->squares;
  leaves_ = std::make_shared<LeafParams>();
  leaves_->leaf_rows = call.leaf_rows;
  params_.columns = norms ? 1 : leaf_columns(call, limits);
  int64_t rows = 0;
  for (const Leaf& leaf : call.leaves) {
    const int index = leaves_->leaf_count++;
    leaves_->leaves[index] = leaf;
    leaves_->leaves[index].first_row = rows;
    if (rows < kListedRows) std::fill_n(leaves_->leaf_of_row + rows, kListedRows - rows, index);
    rows += norms ? call.leaf_rows : ceil_div(int64_t(leaf.columns), params_.columns);
  }
  if (rows > INT32_MAX - kMaxWorld) throw std::invalid_argument("x has over 2^31 rows");
  params_.total_rows = rows;
}

void Launch::plan_prefetch(std::span<const char> weight) {
  const size_t share = std::min(weight.size(), kPrefetchBytes) / grid_.blocks / grid_.ranks;
  const size_t lines = std::min(share, kPrefetchBlockBytes) / kCacheLineBytes;
  params_.prefetch = {weight.data(), uint32_t(lines * kCacheLineBytes)};
  params_.prefetches = lines && uintptr_t(weight.data()) % kWordBytes == 0;
}

void Launch::plan_totals(const Call& call) {
  Backward& backward = params_.backward;
  const int held = grid_.threads * kernel_->key.vectors * call.values_per_word();
  grid_.shared_bytes = backward.totals() * held * sizeof(float);
  if (grid_.shared_bytes > kSharedRowColumns * int(sizeof(float))) {
    throw std::invalid_argument("the totals of these rows do not fit shared memory");
  }
  backward.teams = grid_.blocks;
  if (backward.totals()) totals_ = &totals_kernel();
}

void Launch::cut_into_pieces(const Call& call, int row_vectors) {
  Peers& peers = params_.peers;
  const Exchange& exchange = *call.exchange;
  const int64_t unit = exchange.owners ? peers.world : 1;
  int64_t most = kLocalPieceRows;
  if (!exchange.local) {
    peers.lamport_bytes = lamport_bytes(peers.workspace_bytes);
    peers.staging_bytes = staging_bytes(peers.workspace_bytes);
    const int64_t row = exchange.fp8_wire
                            ? int64_t(ceil_div(params_.columns, kPacketValues)) * kPacketBytes
                            : int64_t(row_vectors) * kWordBytes;
    const int words = RecordSections(params_, call.element_bytes(), kernel_->key.features).words();
    const int64_t record = round_up(int64_t(words) * kWordBytes, kCacheLineBytes);
    const SlotRoom& room = exchange.room;
    const int64_t slot =
        (room.rows + room.rows_per_rank * peers.world) * row + room.records * record;
    if (slot) most = peers.lamport_bytes / slot;
    if (exchange.staging) most = std::min(most, peers.staging_bytes / row);
    most -= most % unit;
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
  auto mix = [&](auto... values) { hash = mixed(hash, values...); };
  for (char letter : call.exchange->name) mix(letter);
  mix(call.exchange->sharded, call.dtype, call.elements, p.columns, p.peers.world);
  mix(kernel_->key.vectors, grid_.blocks, grid_.threads, grid_.cluster, piece_slots_);
  if (p.peers.owners_by_warp) mix(true);
  params_.peers.fingerprint = hash >> 32;
}

// A start knows nothing of its finish's epilogue, so ranks compare the program and the message.
void Launch::set_pair(const Call& call) {
  Peers& pair = params_.pair = params_.peers;
  params_.peers.lamport_at = kControlBytes;
  pair.control_at = pair_control_at(pair.workspace_bytes);
  pair.workspaces += pair.control_at;
  pair.lamport_at = kPairControlBytes;
  pair.lamport_bytes = pair_bytes(pair.workspace_bytes);
  uint64_t hash = mixed(1, call.dtype, call.elements, call.columns, pair.world);
  for (char letter : call.program) hash = mixed(hash, letter);
  pair.fingerprint = hash >> 32;
  // A program may have been planned for a larger workspace. Its starts then send nothing.
  if (slots_ * pair.world * pair.row_bytes > pair.lamport_bytes) pair.lamport_bytes = 0;
}

void Launch::launch_pieces(Params& p, void* stream) const {
  runtime::Grid grid = grid_;
  for (int64_t first = 0; first < slots_; first += piece_slots_) {
    p.first_row = first / slots_per_row_;
    p.rows = std::min<int64_t>(piece_slots_, slots_ - first);
    grid.blocks =
        std::min<int64_t>(grid_.blocks, ceil_div(int64_t(p.rows), teams_per_block_) * grid.cluster);
    p.peers.epoch_share = p.pair.epoch_share = (1 << kEpochShift) / grid.blocks;
    p.peers.epoch_remainder = p.pair.epoch_remainder = (1 << kEpochShift) % grid.blocks;
    const bool last = first + piece_slots_ >= slots_ && !next_ && !totals_;
    p.next_is_ours = grid.dependent_launch && !last;
    runtime::launch(*kernel_, grid, p, stream);
  }
}

void Launch::run(void* stream) const {
  if (leaves_) {
    LeafParams p = *leaves_;
    return launch_pieces(static_cast<Params&>(p) = params_, stream);
  }
  Params p = params_;
  first_.run(stream);
  launch_pieces(p, stream);
  next_.run(stream);
  if (!totals_) return;
  p.peers = {};
  p.next_is_ours = false;
  runtime::Grid grid = grid_;
  grid.blocks = p.backward.totals() * ceil_div(p.columns, kTotalsColumns);
  grid.threads = totals_->max_threads;
  grid.shared_bytes = 0;
  runtime::launch(*totals_, grid, p, stream);
}

}  // namespace car
