// An all-reduce of one array, or either half of one, with or without the norm.
#include "any_spec.h"
#include "device/stages/codes.cuh"
#include "trial.h"

namespace car {
namespace {

constexpr int kWireBlock = 128;

void add_to(std::vector<float>& total, const std::vector<float>& part) {
  total.resize(part.size());
  for (size_t i = 0; i < part.size(); ++i) total[i] += part[i];
}

class RowTrial : public Trial {
 public:
  RowTrial(Route route, int world, std::mt19937_64& random);

  Launch launch(const Group& group, int rank) override;
  std::string mistake(int rank) const override;
  std::string describe() const override;

 private:
  struct Operands {
    Values x, residual, out_residual, out_norm;
  };

  bool only_scatters() const { return route_.halves == Halves::kScatter; }
  bool only_gathers() const { return route_.halves == Halves::kGather; }
  // Then the launch cuts the array into rows.
  bool is_flat() const { return !norm_ && !route_.sharded && !exchange_.pipelined; }
  // A plain all-gather's one result has every row.
  bool keeps_all() const { return !route_.sharded || (only_gathers() && !norm_); }

  void draw_shape(std::mt19937_64& random);
  std::vector<float> over_the_wire(std::vector<float> values) const;
  std::vector<float> sum() const;
  // Where an element of the whole array is in this rank's share, or -1.
  int64_t in_share(int rank, int64_t element) const;

  Route route_;
  const Exchange& exchange_;
  int world_, rows_, columns_;
  int run_rows_;  // of a rank's share that lie together
  bool norm_;
  uint32_t second_island_ = 0;
  std::optional<Shape> shape_;
  Values residual_;
  std::vector<Operands> ranks_;
};

RowTrial::RowTrial(Route route, int world, std::mt19937_64& random)
    : route_(route), exchange_(exchange_named(route.exchange, route.sharded)), world_(world) {
  draw_shape(random);
  while (exchange_.islands && 2 * std::popcount(second_island_) != world) {
    second_island_ = random() % (1 << world);
  }
  const int whole = rows_ * columns_;
  const int share = route.sharded ? ceil_div(rows_, world) * columns_ : whole;
  residual_ = draw(whole, random);
  for (int rank = 0; rank < world; ++rank) {
    Operands& own = ranks_.emplace_back(
        draw(only_gathers() ? share : whole, random), Values(share, 0.0f),
        Values(keeps_all() ? whole : share, NAN), Values(only_scatters() ? share : whole, NAN));
    for (int i = 0; i < whole; ++i) {
      if (const int64_t at = in_share(rank, i); at >= 0) own.residual[at] = residual_[i];
    }
  }
}

void RowTrial::draw_shape(std::mt19937_64& random) {
  const bool half = route_.halves != Halves::kBoth;
  norm_ = (route_.sharded && !half) || up_to(4, random) > 1;
  rows_ = is_flat() ? 1 : up_to(up_to(2, random) == 1 ? 5 : 60, random);
  if (exchange_.pipelined) rows_ *= 2;  // so that a ring is written again
  run_rows_ = ceil_div(rows_, world_);
  if (half) {
    run_rows_ = up_to(run_rows_, random);
    rows_ = round_up(rows_, world_ * run_rows_);
  }
  columns_ = 8 * up_to(exchange_.pipelined ? 64
                       : is_flat()         ? 2000
                       : rows_ > 16        ? 100
                                           : 256,
                       random);
  if (norm_ && !route_.sharded && columns_ > 512 && up_to(3, random) == 1) shape_ = Shape{2, 2};
}

int64_t RowTrial::in_share(int rank, int64_t element) const {
  if (!route_.sharded) return element;
  const int64_t length = run_rows_ * columns_, run = element / length;
  return run % world_ == rank ? run / world_ * length + element % length : -1;
}

Launch RowTrial::launch(const Group& group, int rank) {
  Operands& own = ranks_[rank];
  Call call{.spec = {.world = world_, .halves = route_.halves, .norm = norm_},
            .exchange = &exchange_,
            .elements = rows_ * columns_,
            .columns = is_flat() ? 0 : columns_};
  Params& p = call.params;
  p.x = {bytes(own.x)};
  p.out_residual = {bytes(own.out_residual)};
  if (route_.halves != Halves::kBoth) p.run_rows = run_rows_;
  if (norm_) {
    p.eps = kEps;
    p.residual = {bytes(own.residual)};
    p.out_norm = {bytes(own.out_norm)};
  } else if (only_gathers()) {
    p.out_norm = p.out_residual;
  }
  group.address(p.peers, rank, exchange_);
  p.islands = islands_of(world_, second_island_);
  const Launch launch(call, kLimits, shape_);
  if (launch.spec().pipelined() != exchange_.pipelined) throw std::logic_error("it fell back");
  return launch;
}

std::vector<float> RowTrial::over_the_wire(std::vector<float> values) const {
  const bool fp8 = exchange_.name.starts_with("fp8_wire");
  for (size_t first = 0, end; fp8 && first < values.size(); first = end) {
    end = std::min(first + kWireBlock, (first / columns_ + 1) * columns_);
    float amax = 0;
    for (size_t i = first; i < end; ++i) amax = std::max(amax, std::abs(values[i]));
    const float scale = dynamic_scale(amax);
    for (size_t i = first; i < end; ++i) {
      values[i] = from_fp8_pair(fp8_pair(over_scale(values[i], scale), 0))[0] * scale;
    }
  }
  return values;
}

std::vector<float> RowTrial::sum() const {
  std::vector<float> islands[2], total(rows_ * columns_);
  for (int rank = 0; rank < world_; ++rank) {
    const Values& x = ranks_[rank].x;
    if (!only_gathers()) {
      add_to(islands[second_island_ >> rank & 1], over_the_wire({x.begin(), x.end()}));
      continue;
    }
    for (size_t i = 0; i < total.size(); ++i) {
      if (const int64_t at = in_share(rank, i); at >= 0) total[i] = x[at];
    }
  }
  if (only_gathers()) return total;
  if (!second_island_) return route_.sharded ? islands[0] : over_the_wire(islands[0]);
  for (const auto& island : islands) add_to(total, over_the_wire(island));
  return over_the_wire(total);
}

std::string RowTrial::mistake(int rank) const {
  const Operands& own = ranks_[rank];
  std::vector<float> z = sum();
  for (int first = 0; first < rows_ * columns_; first += columns_) {
    double squares = 0;
    for (int i = first; i < first + columns_; ++i) {
      z[i] = to_bf16(to_bf16(z[i]) + (norm_ ? float(residual_[i]) : 0));
      squares += double(z[i]) * z[i];
      const int64_t at = keeps_all() ? i : in_share(rank, i);
      if (at >= 0 && float(own.out_residual[at]) != z[i]) {
        return wrong(rank, "the sum", i, own.out_residual[at], z[i]);
      }
    }
    for (int i = first; norm_ && i < first + columns_; ++i) {
      const int64_t at = only_scatters() ? in_share(rank, i) : i;
      const float want = z[i] / std::sqrt(squares / columns_ + kEps);
      if (at >= 0 && !is_near(own.out_norm[at], want)) {
        return wrong(rank, "the norm", i, own.out_norm[at], want);
      }
    }
  }
  return "";
}

std::string RowTrial::describe() const {
  const std::string kind = only_scatters()  ? "reduce-scatter by "
                           : only_gathers() ? "all-gather by "
                           : route_.sharded ? "sharded "
                                            : "";
  return kind + route_.exchange + " of " + std::to_string(rows_) + " x " + std::to_string(columns_);
}

}  // namespace

std::unique_ptr<Trial> row_trial(Route route, int world, std::mt19937_64& random) {
  return std::make_unique<RowTrial>(route, world, random);
}

}  // namespace car
