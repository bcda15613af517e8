// A link from rank 0 to its mirror images. headers.py puts this into transport/link.cuh.
//
// A word for peer p is stored at once in the sender's own workspace, where p's word would go. Its
// warp books the link's time for it, and lane 0 stamps its word with when that time ends. A warp
// that has polled all of its words then waits for the latest stamp. So a sender never waits for
// the link, and any number of words are in flight.
//
// A word's stamp is at the same place in rank 1's workspace. Headers are not delayed.

namespace car {

class Paced {
  friend class PacedSteps;

 public:
  // Between the slots that owners send to every rank.
  uint32_t gathered_bytes = kSpec.row_bytes;

  // Before a warp sends so many words from each lane.
  CAR_DEVICE void book(const Peers& peers, uint32_t words) {
    if (lane() != 0) return;
    const uint64_t now = ptx::nanoseconds() << kFractionBits, ticks = words * kTicksAWarp;
    // As on a real link, traffic is spread over several wires. One clock would limit the rate.
    // Owners follow a warp's place, so a wire that did too would get all of an owner's sends.
    const uint32_t place = ptx::block() * kWarp + ptx::thread() / kWarp + uint32_t(now);
    const uint32_t wire = place * kGoldenRatio / (kNever / kWires + 1);
    Control* state = reinterpret_cast<Control*>(first(peers) + PACED_WORKSPACE_BYTES);
    const uint64_t sent = words ? take_turn(&state->flags[wire * 16], now, ticks) + ticks : now;
    due_ = uint32_t((sent >> kFractionBits) + PACED_LATENCY_NS) & ~1u;
  }

  // `buffer` is how far this call's buffer is into a workspace.
  template <Evict kEvict>
  CAR_DEVICE void send(const Peers& peers, uint32_t buffer, bool wanted, char* to, Word w) const {
    const uint64_t distance = to - peers.workspaces - buffer;
    const uint32_t peer = distance / PACED_WORKSPACE_BYTES;
    to = peers.workspaces + buffer + mirrored(peers, distance % PACED_WORKSPACE_BYTES, peer);
    ptx::store_relaxed_if<kEvict>(wanted, to, w);
    stamp(wanted, to, peer ? due_ : kAtOnce);
  }

  CAR_DEVICE void begin_polls() { latest_ = ptx::nanoseconds(); }

  CAR_DEVICE Word poll(const Peers& peers, bool wanted, const char* from, Word w = {}) {
    w = ptx::load_relaxed_if(wanted, from, w);
    // An owner polls its own part of x with the others.
    wanted &= lane() == 0 && uint64_t(from - first(peers)) < PACED_WORKSPACE_BYTES;
    const uint32_t due = load_if(wanted, from + PACED_WORKSPACE_BYTES);
    if (due == kNever) w[0] = kNever;
    if (due % 2 == 0 && int32_t(due - latest_) > 0) latest_ = due;
    return w;
  }

  // The clock is read apart from the polls, which would otherwise each wait for the one before.
  CAR_DEVICE void end_polls() const {
    while (ptx::any_lane(int32_t(uint32_t(ptx::nanoseconds()) - latest_) < 0)) ptx::pause();
  }

  CAR_DEVICE static void clear(bool wanted, char* at) { stamp(wanted, at, kNever); }

 private:
  // Stamps that are times are even.
  static constexpr uint32_t kNever = 0xFFFFFFFF, kAtOnce = 1;
  static constexpr uint32_t kWires = 4, kFractionBits = 6, kGoldenRatio = 0x9E3779B9;
  static constexpr uint64_t kTicksAWarp =
      ((PACED_PICOSECONDS_A_WARP * kWires << kFractionBits) + 999) / 1000;

  CAR_DEVICE static char* first(const Peers& peers) { return peers.workspaces - peers.control_at; }

  // Where the word that rank 0 puts at `offset` in `peer`'s buffer would arrive from `peer`.
  CAR_DEVICE uint32_t mirrored(const Peers& peers, uint32_t offset, uint32_t peer) const {
    const bool by_sender = kSpec.one_shot || offset < peers.area_bytes;
    if (by_sender) return offset + peer * K * kSegmentBytes;
    // Of W slots in a row, each rank owns one.
    const uint32_t place = (offset - peers.area_bytes) / gathered_bytes % kWorld;
    return offset + ((place + peer) % kWorld - place) * gathered_bytes;
  }

  CAR_DEVICE static void stamp(bool wanted, char* word, uint32_t due) {
    store_if(wanted && lane() == 0, word + PACED_WORKSPACE_BYTES, due);
  }

#ifdef __CUDACC_RTC__
  // When the wire is free, from `now` on. It is then busy for `ticks` more.
  CAR_DEVICE static uint64_t take_turn(uint64_t* free, uint64_t now, uint64_t ticks) {
    uint64_t start;
    asm volatile(
        "red.relaxed.gpu.global.max.u64 [%1], %2; atom.relaxed.gpu.global.add.u64 %0, [%1], %3;"
        : "=l"(start)
        : "l"(free), "l"(now), "l"(ticks)
        : "memory");
    return start;
  }

  CAR_DEVICE static uint32_t load_if(bool wanted, const char* from) {
    uint32_t v = kAtOnce;
    asm volatile(CAR_IF("%2", "ld.relaxed.gpu.global.u32 %0, [%1]")
                 : "+r"(v)
                 : "l"(from), "r"(int(wanted))
                 : "memory");
    return v;
  }

  CAR_DEVICE static void store_if(bool wanted, char* to, uint32_t v) {
    asm volatile(CAR_IF("%2", "st.relaxed.gpu.global.u32 [%0], %1")::"l"(to), "r"(v),
                 "r"(int(wanted))
                 : "memory");
  }
#else
  static uint64_t take_turn(uint64_t* free, uint64_t now, uint64_t ticks) {
    for (uint64_t seen = __atomic_load_n(free, __ATOMIC_RELAXED);;) {
      const uint64_t start = seen < now ? now : seen;
      if (__atomic_compare_exchange_n(free, &seen, start + ticks, false, 0, 0)) return start;
    }
  }

  static uint32_t load_if(bool wanted, const char* from) {
    if (!wanted) return kAtOnce;
    return __atomic_load_n(reinterpret_cast<const uint32_t*>(from), __ATOMIC_RELAXED);
  }

  static void store_if(bool wanted, char* to, uint32_t v) {
    if (wanted) __atomic_store_n(reinterpret_cast<uint32_t*>(to), v, __ATOMIC_RELAXED);
  }
#endif

  uint32_t due_ = 0, latest_ = 0;
};

}  // namespace car
