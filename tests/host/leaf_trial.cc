// Several arrays in one launch: their sums, or their norms where the ranks share out the columns.
#include "trial.h"

namespace car {
namespace {

class LeafTrial : public Trial {
 public:
  LeafTrial(Route route, int world, std::mt19937_64& random)
      : exchange_(exchange_named(route.exchange, false)), world_(world) {
    rows_ = norms() ? up_to(40, random) : 1;
    arrays_.resize(up_to(norms() ? 3 : 12, random));
    for (Array& array : arrays_) {
      // Some are ragged, and some take a thread several turns.
      array.columns = up_to(200, random) * (up_to(3, random) == 1 ? 1 : 8);
      for (int rank = 0; rank < world; ++rank) {
        array.x.push_back(draw(rows_ * array.columns, random));
        array.out.emplace_back(rows_ * array.columns, NAN);
      }
    }
  }

  Launch launch(const Group& group, int rank) override {
    Call call{.spec = {.world = world_, .norm = norms()},
              .exchange = &exchange_,
              .leaf_rows = uint32_t(norms() ? rows_ : 0)};
    for (Array& array : arrays_) {
      call.leaves.push_back(
          {bytes(array.x[rank]), nullptr, bytes(array.out[rank]), uint32_t(array.columns)});
    }
    call.params.eps = kEps;
    group.address(call.params.peers, rank, exchange_);
    return Launch(call, kLimits);
  }

  std::string mistake(int rank) const override {
    for (size_t index = 0; index < arrays_.size(); ++index) {
      const Array& array = arrays_[index];
      const std::vector<float> want = norms() ? norm(array, rank) : sum(array);
      for (size_t i = 0; i < want.size(); ++i) {
        const float got = array.out[rank][i];
        if (norms() ? !is_near(got, want[i]) : got != want[i]) {
          return wrong(rank, "array " + std::to_string(index), i, got, want[i]);
        }
      }
    }
    return "";
  }

  std::string describe() const override {
    return std::string(exchange_.name) + " of " + std::to_string(arrays_.size()) + " arrays";
  }

 private:
  struct Array {
    int columns;
    std::vector<Values> x, out;  // by rank
  };

  bool norms() const { return exchange_.squares; }

  static std::vector<float> sum(const Array& array) {
    std::vector<float> total(array.columns);
    for (int i = 0; i < array.columns; ++i) {
      for (const Values& x : array.x) total[i] += float(x[i]);
      total[i] = to_bf16(total[i]);
    }
    return total;
  }

  std::vector<float> norm(const Array& array, int rank) const {
    std::vector<float> y(array.x[rank].begin(), array.x[rank].end());
    for (size_t first = 0; first < y.size(); first += array.columns) {
      const size_t end = first + array.columns;
      double squares = 0;
      for (const Values& x : array.x) {
        for (size_t i = first; i < end; ++i) squares += double(float(x[i])) * float(x[i]);
      }
      const double root = std::sqrt(squares / (array.columns * world_) + kEps);
      for (size_t i = first; i < end; ++i) y[i] /= root;
    }
    return y;
  }

  const Exchange& exchange_;
  int world_, rows_;
  std::vector<Array> arrays_;
};

}  // namespace

std::unique_ptr<Trial> leaf_trial(Route route, int world, std::mt19937_64& random) {
  return std::make_unique<LeafTrial>(route, world, random);
}

}  // namespace car
