#include "binding/collective.h"

#include <algorithm>
#include <bit>

#include "shared/workspace_layout.h"

namespace car::binding {

Collective::Collective(AttributeReader& read, Roles& roles) {
  const bool sharded = read.integer({.name = "shard_residual", .otherwise = 0, .most = 1});
  plan_.exchange = &exchange_named(read.text({.name = "exchange", .otherwise = "none"}), sharded);
  plan_.group = read.text({.name = "group", .otherwise = ""});
  plan_.world = read.integer({.name = "world", .otherwise = 1, .least = 1, .most = kMaxWorld});
  plan_.ranks = read.integer({.name = "ranks", .otherwise = 1, .least = 1, .most = kMaxWorld});
  second_island_ =
      read.integer({.name = "second_island", .otherwise = 0, .most = (1 << kMaxIslandsWorld) - 1});
  static constexpr const char* kHalfNames[] = {"both", "scatter", "gather"};
  halves_ = Halves(read.choice({.name = "halves", .names = kHalfNames}));
  run_rows_ = read.integer({.name = "run_rows", .otherwise = 0, .most = INT32_MAX});
  multiprocessors_ = read.integer({.name = "multiprocessors", .otherwise = 0, .most = kMaxBlocks});
  partition_ = roles.operand("partition");
}

void Collective::check() const {
  const Exchange& exchange = *plan_.exchange;
  const int world = plan_.world;
  require_within("world", world, exchange.local ? 1 : 2, exchange.local ? 1 : kMaxWorld);
  require(plan_.ranks == 1 || plan_.ranks == world, "ranks must be 1 or world");
  if (exchange.islands) require_within("world", world, 2, kMaxIslandsWorld);
  require_within("second_island", second_island_, 0, exchange.islands ? (1 << world) - 1 : 0);
  require(!exchange.islands || (world >= 4 && 2 * std::popcount(second_island_) == world),
          "second_island must hold half of at least four ranks");
  require(halves_ == Halves::kBoth || (exchange.sharded && !exchange.fp8_wire),
          "halves goes with shard_residual and a lossless exchange");
  require(exchange.sharded || !run_rows_, "run_rows goes with shard_residual");
  require(bool(partition_) == (world > 1 && plan_.ranks == 1),
          "partition goes with a mesh's ranks");
}

void Collective::bind(const Buffers& buffers, Call& call) const {
  call.exchange = plan_.exchange;
  call.ranks = plan_.ranks;
  call.multiprocessors = multiprocessors_;
  call.spec.halves = halves_;
  call.params.run_rows = run_rows_;
  if (halves_ != Halves::kBoth || run_rows_) {
    const int64_t turn = int64_t(plan_.world) * std::max(run_rows_, 1u);
    require(call.columns && call.elements / call.columns % turn == 0,
            "the ranks must have equal shares of the rows, in whole runs");
  }
  call.spec.world = plan_.world;
  if (second_island_) call.params.islands = islands_of(plan_.world, second_island_);
  call.params.peers.partition =
      reinterpret_cast<const uint32_t*>(buffers.tensor(partition_, Element::kUint32, 1).data);
}

}  // namespace car::binding
