// The same link for a pipeline, whose rows count as arrived only with their step's signal. So its
// signaller books each step as a whole, and holds the next meeting back until that has crossed.
#include "shared/pipeline.h"

namespace car {

class PacedSteps {
 public:
  // A pipeline sends nothing before the headers have arrived, so here they take their time.
  CAR_DEVICE explicit PacedSteps(int rows)
      : rows_(rows), due_(ptx::nanoseconds() + PACED_LATENCY_NS) {}

  CAR_DEVICE void await() const {
    while (ptx::any_lane(lane() == 0 && ptx::nanoseconds() < due_)) ptx::pause();
  }

  // The step before has ended. Its rows could enter the link from its start on.
  CAR_DEVICE void start(const Peers& peers, int step) {
    const uint64_t now = ptx::nanoseconds(), bytes = sent_in(step - 1);
    if (lane() == 0 && bytes) {
      Control* state = reinterpret_cast<Control*>(Paced::first(peers) + PACED_WORKSPACE_BYTES);
      const uint64_t ticks = bytes * (PACED_PICOSECONDS_A_WARP << kBits) / (kSegmentBytes * 1000);
      uint64_t* wire = &state->flags[Paced::kWires * 16];
      const uint64_t end = Paced::take_turn(wire, started_ << kBits, ticks) + ticks;
      const int64_t left = int64_t(end - (now << kBits)) >> kBits;
      due_ = now + (left > 0 ? left : 0) + PACED_LATENCY_NS;
    }
    started_ = now;
  }

 private:
  static constexpr uint32_t kBits = Paced::kFractionBits;

  CAR_DEVICE uint64_t sent_in(int step) const {
    const Pipeline plan(kSpec);
    auto rows = [&](int lag) {
      const int first = step * plan.step - lag, end = smaller(first + plan.step, rows_);
      return end > 0 && end > first ? end - (first > 0 ? first : 0) : 0;
    };
    const uint64_t row = kSpec.columns * kElementBytes;
    const uint64_t result = plan.sends_records ? RecordSections(kSpec).words() * kWordBytes : row;
    return (kWorld - 1) *
           (plan.scatters * rows(0) * row + plan.gathers * rows(plan.publish_lag) * result);
  }

  const int rows_;
  uint64_t due_, started_ = 0;
};

}  // namespace car
