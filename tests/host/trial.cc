#include "trial.h"

#include "device/stages/codes.cuh"

namespace car {
namespace {

constexpr int kWireBlock = 128;
constexpr float kEps = 1e-6f;
// Few multiprocessors make each block loop over many rows.
constexpr Limits kLimits{.multiprocessors = 1, .clusters = true, .dependent_launch = false};

float to_bf16(float v) { return __nv_bfloat16(v); }

void add_to(std::vector<float>& total, const std::vector<float>& part) {
  total.resize(part.size());
  for (size_t i = 0; i < part.size(); ++i) total[i] += part[i];
}

}  // namespace

Trial::Trial(Route route, int world, std::mt19937_64& random)
    : route_(route), exchange_(exchange_named(route.exchange, route.sharded)), world_(world) {
  auto up_to = [&](int most) -> int { return 1 + random() % most; };
  // Without a norm the array is flat, and the launch cuts it into rows.
  norm_ = route.sharded || up_to(4) > 1;
  rows_ = norm_ ? up_to(up_to(2) == 1 ? 5 : 60) : 1;
  columns_ = 8 * up_to(!norm_ ? 2000 : rows_ > 16 ? 100 : 256);
  if (norm_ && !route.sharded && columns_ > 512 && up_to(3) == 1) shape_ = Shape{2, 2};
  while (exchange_.islands && 2 * std::popcount(second_island_) != world) {
    second_island_ = random() % (1 << world);
  }

  auto draw = [&] {
    Values values(rows_ * columns_);
    for (auto& v : values) v = (up_to(4001) - 2001) / 256.0f;
    return values;
  };
  residual_ = draw();
  const int kept = (route.sharded ? ceil_div(rows_, world) : rows_) * columns_;
  for (int rank = 0; rank < world; ++rank) {
    Operands& own = ranks_.emplace_back(draw(), Values(kept, 0.0f), Values(kept, NAN),
                                        Values(residual_.size(), NAN));
    for (size_t i = 0; i < residual_.size(); ++i) {
      if (const int64_t at = kept_at(rank, i); at >= 0) own.residual[at] = residual_[i];
    }
  }
}

int64_t Trial::kept_at(int rank, int64_t element) const {
  if (!route_.sharded) return element;
  const int64_t share = ceil_div(rows_, world_) * columns_;
  return element / share == rank ? element % share : -1;
}

Launch Trial::launch(const Group& group, int rank) {
  auto tensor = [](Values& values) { return Tensor{reinterpret_cast<char*>(values.data())}; };
  Operands& own = ranks_[rank];
  Call call{.exchange = &exchange_, .elements = rows_ * columns_, .columns = norm_ ? columns_ : 0};
  Params& p = call.params;
  p.x = tensor(own.x);
  p.out_residual = tensor(own.out_residual);
  if (norm_) {
    p.options.norm = true;
    p.options.eps = kEps;
    p.residual = tensor(own.residual);
    p.out_norm = tensor(own.out_norm);
  }
  group.address(p.peers, rank, exchange_);
  set_islands(p.peers, second_island_);
  return Launch(call, kLimits, shape_);
}

std::vector<float> Trial::over_the_wire(std::vector<float> values) const {
  const bool fp8 = exchange_.name.starts_with("fp8_wire");
  for (size_t first = 0, end; fp8 && first < values.size(); first = end) {
    end = std::min(first + kWireBlock, (first / columns_ + 1) * columns_);
    float amax = 0;
    for (size_t i = first; i < end; ++i) amax = std::max(amax, std::abs(values[i]));
    const float scale = dynamic_scale(amax);
    for (size_t i = first; i < end; ++i) {
      values[i] = from_fp8_pair(fp8_pair(over_scale(values[i], scale), 0)).x * scale;
    }
  }
  return values;
}

std::vector<float> Trial::sum() const {
  std::vector<float> islands[2], total;
  for (int rank = 0; rank < world_; ++rank) {
    const Values& x = ranks_[rank].x;
    add_to(islands[second_island_ >> rank & 1], over_the_wire({x.begin(), x.end()}));
  }
  if (!second_island_) return route_.sharded ? islands[0] : over_the_wire(islands[0]);
  for (const auto& island : islands) add_to(total, over_the_wire(island));
  return over_the_wire(total);
}

std::string Trial::mistake(int rank) const {
  const Operands& own = ranks_[rank];
  auto wrong = [&](const char* what, int at, float got, float want) {
    return "rank " + std::to_string(rank) + " has " + std::to_string(got) + " for " +
           std::to_string(want) + " at element " + std::to_string(at) + " of the " + what;
  };
  std::vector<float> z = sum();
  for (int first = 0; first < rows_ * columns_; first += columns_) {
    double squares = 0;
    for (int i = first; i < first + columns_; ++i) {
      z[i] = to_bf16(to_bf16(z[i]) + (norm_ ? float(residual_[i]) : 0));
      squares += double(z[i]) * z[i];
      const int64_t at = kept_at(rank, i);
      if (at >= 0 && float(own.out_residual[at]) != z[i]) {
        return wrong("sum", i, own.out_residual[at], z[i]);
      }
    }
    for (int i = first; norm_ && i < first + columns_; ++i) {
      const float got = own.out_norm[i], want = z[i] / std::sqrt(squares / columns_ + kEps);
      // One step of bfloat16.
      if (!(std::abs(got - want) <= std::abs(want) / 128)) return wrong("norm", i, got, want);
    }
  }
  return "";
}

std::string Trial::describe() const {
  return std::string(route_.sharded ? "sharded " : "") + route_.exchange + " of " +
         std::to_string(rows_) + " x " + std::to_string(columns_);
}

}  // namespace car
