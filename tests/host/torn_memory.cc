// ThreadSanitizer is told of no order between ranks beyond what the protocol relies on:
//   - a flag's release and acquire;
//   - a kernel boundary: once a kernel that saw a peer's header has ended, all that the peer did
//     before the kernel that sent it is in the past.
// Staged rows are plain accesses, so any that these two leave unordered is reported. Lamport words
// race by design; their parts are relaxed atomics, and results show whether they were read whole.
#include "torn_memory.h"

#include <atomic>
#include <cstddef>

#include "any_spec.h"
#include "device/transport/lamport.cuh"

namespace car::torn {
namespace {

using enum std::memory_order;

// A peer is less than two calls away, so this many epochs are never confused.
constexpr int kEpochs = 4;
constexpr int kPartsPerPause = 200;
constexpr int kScalarsPerPause = 50;

const char* base;
uint32_t stride;
uint64_t first_seed;
Bug bug;

std::atomic<uint64_t> partial, seeded_threads;
uint64_t started[kMaxWorld][kEpochs];                    // tokens
std::atomic<bool> heard[kMaxWorld][kMaxWorld][kEpochs];  // [rank][sender]

template <class V>
std::atomic_ref<V> shared(const V* at) {
  return std::atomic_ref(*const_cast<V*>(at));
}

// A cluster's warps share the generator, which is no race that a GPU would have.
[[gnu::no_sanitize_thread]] uint32_t below(uint32_t limit) {
  thread_local uint64_t state = first_seed << 32 | seeded_threads.fetch_add(1, relaxed);
  state = state * 6364136223846793005 + 1442695040888963407;
  return (state >> 33) % limit;
}

void sometimes_pause(int one_in) {
  if (below(one_in) == 0) machine::pause();
}

template <class Visit>
void each_part_shuffled(Visit visit) {
  uint32_t left = 0x3210;  // a nibble for each part
  for (int count = 4; count; --count) {
    const int shift = 4 * below(count);
    sometimes_pause(kPartsPerPause);
    visit(left >> shift & 3);
    left = (left >> shift >> 4 << shift) | (left & ((1 << shift) - 1));
  }
}

uint64_t rank_of(const void* at) { return (static_cast<const char*>(at) - base) / stride; }
uint32_t offset_of(const void* at) { return (static_cast<const char*>(at) - base) % stride; }

// The parts of a staged word, or null for a Lamport word.
uint32_t* staged(const char* at) {
  const uint32_t first = kControlBytes + 2 * lamport_bytes(stride), offset = offset_of(at);
  if (offset < first) return nullptr;
  const bool second = offset >= first + staging_bytes(stride);
  if (bug == Bug::kOneStagingBuffer && second) at -= staging_bytes(stride);
  return reinterpret_cast<uint32_t*>(const_cast<char*>(at));
}

void start_kernel(const Params& p, int) {
  const uint64_t counter = shared(&control_of(p.peers, p.peers.rank)->counter).load(relaxed);
  machine::publish(&started[p.peers.rank][(counter >> kEpochShift) % kEpochs]);
}

void end_kernel(const Params& p, int world) {
  for (int sender = 0; sender < world; ++sender) {
    for (int epoch = 0; epoch < kEpochs; ++epoch) {
      if (!heard[p.peers.rank][sender][epoch].exchange(false, relaxed)) continue;
      machine::observe(&started[sender][epoch]);
    }
  }
}

// Whose header a word holds, or -1 if it is something else.
int header_sender(const uint64_t* at) {
  const uint64_t index = (offset_of(at) - offsetof(Control, headers)) / sizeof(*at);
  return index < 2 * kMaxWorld && rank_of(at) < kMaxWorld ? index % kMaxWorld : -1;
}

}  // namespace

void install(const char* workspaces, uint32_t workspace_bytes, uint64_t seed, Bug wanted) {
  base = workspaces;
  stride = workspace_bytes;
  first_seed = seed;
  bug = wanted;
  machine::before_kernel = start_kernel;
  machine::after_kernel = end_kernel;
}

uint64_t partial_words() { return partial; }

}  // namespace car::torn

namespace car::ptx {

using namespace torn;

Word load_torn(const char* from) {
  Word w;
  if (const uint32_t* plain = staged(from)) {
    each_part_shuffled([&](int i) { w[i] = plain[i]; });
    return w;
  }
  const auto* parts = reinterpret_cast<const uint32_t*>(from);
  each_part_shuffled([&](int i) { w[i] = shared(parts + i).load(relaxed); });
  if (is_missing(w) && (w[0] & w[1] & w[2] & w[3]) != kEmpty) partial.fetch_add(1, relaxed);
  // Sealing hides the parts that have not come, as if the poll looked at the first alone.
  return bug == Bug::kPollOnePart && w[0] != kEmpty ? sealed(w) : w;
}

void store_torn(char* to, Word w) {
  if (uint32_t* plain = staged(to)) return each_part_shuffled([&](int i) { plain[i] = w[i]; });
  each_part_shuffled([&](int i) {
    const uint32_t old = shared(reinterpret_cast<uint32_t*>(to) + i).exchange(w[i], relaxed);
    if (bug == Bug::kNone && old != kEmpty && w[i] != kEmpty) {
      machine::fault("a store met a Lamport word that was not cleared");
    }
  });
}

uint64_t load_relaxed(const uint64_t* from) {
  sometimes_pause(kPartsPerPause);
  int sender = header_sender(from);
  if (sender >= 0 && bug == Bug::kNoHeaders) {
    // A rank reads its own header in place of each peer's.
    from += int(rank_of(from)) - sender;
    sender = rank_of(from);
  }
  const uint64_t value = shared(from).load(relaxed);
  if (sender >= 0) heard[rank_of(from)][sender][(value >> 32) % kEpochs].store(true, relaxed);
  return value;
}

uint64_t load_acquire(const uint64_t* from) {
  sometimes_pause(kPartsPerPause);
  if (const int sender = header_sender(from); sender >= 0 && bug != Bug::kNoHeaders) {
    machine::observe(&started[sender][(shared(from).load(relaxed) >> 32) % kEpochs]);
  }
  return bug == Bug::kFlagWithoutAcquire ? shared(from).load(relaxed) : shared(from).load(acquire);
}

void store_relaxed(uint64_t* to, uint64_t v) {
  while (below(2)) machine::pause();  // so that data often overtakes its header
  shared(to).store(v, relaxed);
}

void store_release(uint64_t* to, uint64_t v) {
  sometimes_pause(kScalarsPerPause);
  bug == Bug::kFlagWithoutRelease ? shared(to).store(v, relaxed) : shared(to).store(v, release);
}

}  // namespace car::ptx
