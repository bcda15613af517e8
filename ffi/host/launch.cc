#include "host/launch.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <stdexcept>
#include <string>

#include "shared/workspace_layout.h"

namespace car {
namespace {

constexpr int kCacheLineBytes = 128;
constexpr int kTotalsThreads = 512;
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

void set_rows(Call& call, const Limits& limits) {
  Params& p = call.params;
  const int64_t columns = call.columns ? call.columns : flat_columns(call, limits);
  const int64_t rows = ceil_div(call.elements, columns);
  if (rows > INT32_MAX - kMaxWorld) throw std::invalid_argument("x has over 2^31 rows");
  call.spec.columns = columns;
  call.spec.flat = !call.columns;
  p.total_rows = rows;
  p.last_columns = call.elements - (rows - 1) * columns;
  p.shard_rows = ceil_div(rows, call.spec.world);
  if (!p.run_rows) p.run_rows = p.shard_rows;
  call.spec.in_runs = p.run_rows != p.shard_rows;
  p.scale_rows = call.spec.halves == Halves::kScatter ? p.shard_rows : rows;
}

// What the call's tensors and its exchange add to its options.
void complete_spec(Call& call) {
  const Params& p = call.params;
  Spec& s = call.spec;
  auto set = [](Stored& stored, const Tensor& t) {
    stored = t.data ? std::max(stored, Stored::kAsX) : Stored::kAbsent;
  };
  set(s.bias, p.bias);
  set(s.pre_weight, p.pre_weight);
  set(s.residual, p.residual);
  set(s.out_residual, p.out_residual);
  set(s.norm_bias, p.norm_bias);
  set(s.expert_weights, p.experts.weights);
  if (call.leaves.empty()) set(s.weight, p.weight);
  s.pre_norm |= bool(p.pre_weight.data);
  s.out_norm = p.out_norm.data;
  s.eps_operand = p.eps_operand.data;
  s.expert_count = p.experts.count.data;
  s.expert_bias = p.experts.bias.data;
  s.shared_expert = p.experts.shared.data;
  s.backward = p.norm_input.data;
  s.stacked = call.ranks > 1;
  s.one_shot = call.exchange->low_latency;
  s.multicast = call.exchange->multicast;
  s.islands = call.exchange->islands;
  s.sharded = call.exchange->sharded;
}

std::string_view skeleton_of(const Call& call) {
  if (call.exchange->squares) return "sharded_norm";
  if (call.exchange->pipelined) return "pipeline";
  return call.spec.backward ? "backward" : call.leaves.empty() ? "forward" : "leaves";
}

void choose_channel(Call& call) {
  Peers& peers = call.params.peers;
  peers.lamport_bytes = lamport_bytes(peers.workspace_bytes, call.aside);
  peers.staging_bytes = staging_bytes(peers.workspace_bytes, call.aside);
  peers.control_at = call.aside ? side_channel_at(peers.workspace_bytes) : 0;
  peers.workspaces += peers.control_at;
  if (peers.multicast_view) peers.multicast_view += peers.control_at;
}

Limits within_budget(Limits limits, const Call& call) {
  if (call.multiprocessors) {
    limits.multiprocessors = std::min(limits.multiprocessors, call.multiprocessors);
  }
  limits.dependent_launch &= !call.aside;
  return limits;
}

// A call may meet a smaller workspace than it was planned for. Two-shot gives the same bits.
bool lacks_a_pipeline(Call call, const Limits& limits) {
  complete_spec(call);
  set_rows(call, limits);
  return !fit_call(call, limits, std::nullopt).teams;
}

}  // namespace

Islands islands_of(int world, uint32_t second_island) {
  Islands islands{};
  int place = 0;
  for (uint32_t island : {0, 1}) {
    for (int rank = 0; rank < world; ++rank) {
      if ((second_island >> rank & 1) != island) continue;
      islands.places[rank] = place;
      islands.ranks[place++] = rank;
    }
  }
  return islands;
}

Launch::Launch(Call call, const Limits& whole, std::optional<Shape> shape)
    : first_(call.first, call.spec.dtype, whole, false),
      next_(call.next, call.spec.dtype, whole, true) {
  if (!call.exchange->local) choose_channel(call);
  if (call.exchange->pipelined && lacks_a_pipeline(call, whole)) {
    call.exchange = &exchange_named("two_shot", call.exchange->sharded);
    if (!call.aside) call.multiprocessors = 0;
  }
  const Limits limits = within_budget(whole, call);
  complete_spec(call);
  call.leaves.empty() ? set_rows(call, limits) : set_leaves(call, limits);
  const Fit chosen = fit_call(call, limits, shape);
  if (!chosen.teams) throw std::invalid_argument("no kernel fits this call");
  Params& p = params_ = call.params;
  kernel_ = {skeleton_of(call), call.exchange->algorithm, call.spec, call.row_program};
  program_buffers_ = call.program_buffers;
  Spec& s = kernel_.spec;
  s.rows = chosen.rows;
  s.vectors = chosen.vectors;
  s.threads = chosen.threads;
  s.cluster = chosen.cluster;
  s.lanes = chosen.lanes;
  s.resident = chosen.resident;
  s.depth = chosen.depth;
  s.step = chosen.step;
  s.bundle = chosen.bundle;
  s.lean = call.exchange->owners_by_warp && s.rows == Rows::kMany && s.source == SourceKind::kPlain;
  if (s.rows != Rows::kGeneral && !is_aligned(p)) {
    throw std::invalid_argument("a buffer does not start at a multiple of 16 bytes");
  }
  p.between_matmuls = limits.dependent_launch && first_ && next_;
  if (chosen.lanes) teams_per_block_ = chosen.threads / chosen.lanes;
  slots_per_row_ = s.sharded || s.pipelined() ? s.world : 1;
  slots_ = round_up(int64_t(p.total_rows), slots_per_row_);
  const int vectors = ceil_div(s.columns, s.values_per_word());
  cut_into_pieces(call, call.exchange->squares ? 1 : round_up(vectors, s.vectors * int(kWarp)));

  int teams = std::min<int64_t>(chosen.teams, piece_slots_ / (s.pipelined() ? s.world : 1));
  p.owners_by_warp = s.lean && piece_slots_ <= int64_t(kMostTurnsByWarp) * teams;
  if (call.exchange->owners && !p.owners_by_warp && teams < piece_slots_) {
    // Then each team's rows take their owners in turn, and every team has as much to add.
    while (std::gcd(teams, s.world) != 1) --teams;
  }
  grid_ = {
      .blocks = round_up(ceil_div(teams, teams_per_block_) * chosen.cluster, s.bundled()),
      .ranks = call.ranks,
      .dependent_launch = limits.dependent_launch,
      .beside_matmul = bool(first_),
      .in_pairs = call.aside && limits.clusters,
  };
  if (s.rows == Rows::kOne && !call.next_weight.empty()) plan_prefetch(call.next_weight);
  if (s.totals) plan_totals();
  if (!call.exchange->local) take_fingerprint(call);
}

void Launch::set_leaves(Call& call, const Limits& limits) {
  const bool norms = call.exchange->squares;
  leaves_ = std::make_shared<LeafParams>();
  leaves_->leaf_rows = call.leaf_rows;
  call.spec.columns = norms ? 1 : leaf_columns(call, limits);
  int64_t rows = 0;
  for (const Leaf& leaf : call.leaves) {
    const int index = leaves_->leaf_count++;
    leaves_->leaves[index] = leaf;
    leaves_->leaves[index].first_row = rows;
    if (rows < kListedRows) std::fill_n(leaves_->leaf_of_row + rows, kListedRows - rows, index);
    rows += norms ? call.leaf_rows : ceil_div(int64_t(leaf.columns), call.spec.columns);
  }
  if (rows > INT32_MAX - kMaxWorld) throw std::invalid_argument("x has over 2^31 rows");
  call.params.total_rows = rows;
}

void Launch::plan_prefetch(std::span<const char> weight) {
  const size_t share = std::min(weight.size(), kPrefetchBytes) / grid_.blocks / grid_.ranks;
  const size_t lines = std::min(share, kPrefetchBlockBytes) / kCacheLineBytes;
  const bool aligned = uintptr_t(weight.data()) % kWordBytes == 0;
  params_.prefetch = {weight.data(), aligned ? uint32_t(lines * kCacheLineBytes) : 0};
  kernel_.spec.prefetches = true;
}

void Launch::plan_totals() {
  const Spec& s = spec();
  if (runtime::shared_bytes(s) > kSharedRowColumns * int(sizeof(float))) {
    throw std::invalid_argument("the totals of these rows do not fit shared memory");
  }
  params_.totals.teams = grid_.blocks;
  totals_ = {.skeleton = "totals",
             .spec = {.dtype = Dtype::kFloat32,
                      .columns = s.columns,
                      .vectors = 1,
                      .threads = kTotalsThreads,
                      .cluster = 1,
                      .resident = kTotalsThreads,
                      .world = 1,
                      .stacked = s.stacked}};
}

void Launch::cut_into_pieces(const Call& call, int row_vectors) {
  Peers& peers = params_.peers;
  Spec& s = kernel_.spec;
  const Exchange& exchange = *call.exchange;
  const int64_t unit = exchange.owners || exchange.pipelined ? s.world : 1;
  // A flag counts a pipeline's steps.
  int64_t most = exchange.pipelined ? unit << (kFlagEpochShift - 1) : kLocalPieceRows;
  if (!exchange.local) {
    const int64_t row = exchange.fp8_wire
                            ? int64_t(ceil_div(s.columns, kPacketValues)) * kPacketBytes
                            : int64_t(row_vectors) * kWordBytes;
    const SlotRoom& room = exchange.room;
    const int64_t slot =
        (room.rows + room.rows_per_rank * s.world) * row + room.records * RecordSections(s).bytes();
    if (slot) most = peers.lamport_bytes / slot;
    if (exchange.staging) most = std::min(most, peers.staging_bytes / row);
    most -= most % unit;
    if (most == 0) {
      throw std::invalid_argument("rows of " + std::to_string(s.columns) +
                                  " columns do not fit the workspace; raise workspace_bytes");
    }
    s.row_bytes = row;
  }
  const int64_t even = round_up(ceil_div(slots_, ceil_div(slots_, most)), unit);
  peers.area_bytes = even * s.row_bytes;
  piece_slots_ = std::min(even, slots_);
}

void Launch::take_fingerprint(const Call& call) {
  const Spec& s = spec();
  uint64_t hash = call.identity;
  auto mix = [&](auto... values) { hash = mixed(hash, values...); };
  for (char letter : call.exchange->name) mix(letter);
  mix(call.exchange->sharded, s.dtype, call.elements, s.columns, s.world);
  mix(s.vectors, grid_.blocks, s.threads, s.cluster, piece_slots_);
  if (params_.owners_by_warp) mix(true);
  params_.peers.fingerprint = hash >> 32;
}

std::vector<Kernel> Launch::kernels() const {
  std::vector<Kernel> all = {kernel_};
  for (const auto& other : {first_.kernel(), next_.kernel(), totals_}) {
    if (other) all.push_back(*other);
  }
  return all;
}

void Launch::load(const std::string& description) const {
  for (const Kernel& kernel : kernels()) kernels::load(kernel, description);
}

void Launch::launch_pieces(Params& p, void* stream) const {
  const runtime::Function function = kernels::function(kernel_);
  runtime::Grid grid = grid_;
  for (int64_t first = 0; first < slots_; first += piece_slots_) {
    p.first_row = first / slots_per_row_;
    p.rows = std::min<int64_t>(piece_slots_, slots_ - first);
    grid.blocks = std::min<int64_t>(grid_.blocks,
                                    ceil_div(int64_t(p.rows), teams_per_block_) * spec().cluster);
    grid.blocks = round_up(grid.blocks, spec().bundled());
    p.peers.epoch_share = (1 << kEpochShift) / grid.blocks;
    p.peers.epoch_remainder = (1 << kEpochShift) % grid.blocks;
    const bool last = first + piece_slots_ >= slots_ && !next_ && !totals_;
    p.next_is_ours = grid.dependent_launch && !last;
    runtime::launch(function, spec(), grid, &p, stream);
  }
}

void Launch::run(void* stream) const {
  if (leaves_) {
    LeafParams p = *leaves_;
    return launch_pieces(static_cast<Params&>(p) = params_, stream);
  }
  ProgramParams p{params_, program_buffers_};
  first_.run(stream);
  launch_pieces(p, stream);
  next_.run(stream);
  if (!totals_) return;
  p.peers = {};
  p.next_is_ours = false;
  runtime::Grid grid = grid_;
  grid.blocks = spec().totals * ceil_div(spec().columns, kTotalsColumns);
  runtime::launch(kernels::function(*totals_), totals_->spec, grid, &p, stream);
}

}  // namespace car
