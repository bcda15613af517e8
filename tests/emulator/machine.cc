// machine.h, and ffi/host/runtime.h on top of it.
#include "machine.h"

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "fibers.h"
#include "host/runtime.h"

namespace car::machine {
namespace {

std::atomic<int> multiprocessors = 32;

constexpr uint32_t kLineBytes = 128;

// A cluster that waits sleeps ever longer, up to this much for each rank. Else many ranks would
// take the host's few cores from the one that they wait for.
constexpr std::chrono::microseconds kShortestSleep{200};

std::atomic<uint64_t> sent_bytes[kMaxWorld], stray_bytes[kMaxWorld];
std::atomic<int> lost_warp = -1;
std::mutex prefetches_mutex;
std::vector<std::array<uint64_t, 2>> prefetches;
// If not 0, other work leaves a rank's GPU room for only this many clusters at a time.
std::atomic<int> room[kMaxWorld];

struct Barrier {
  uint32_t arrived = 0, passed = 0;
  // What the threads brought, for this passage and the one before.
  uint32_t values[2][kWarp] = {};
};

struct Copy {
  char* to;
  const char* from;
  int group;
  std::array<char, kWordBytes> early;
};

struct Fiber {
  Context context;
  Place place;
  const uint32_t* blocked_on = nullptr;  // runs again once this differs from `blocked_at`
  uint32_t blocked_at = 0;
  bool done = false;
  std::vector<Copy> copies;
  int groups = 0;
};

class Cluster {
 public:
  Cluster(const std::function<void()>& kernel, const Spec& spec, const runtime::Grid& grid,
          const Peers& peers, char* const* stacks)
      : grid_(grid),
        spec(spec),
        kernel(kernel),
        peers(peers),
        fibers(spec.block_threads() * spec.cluster),
        warps(fibers.size() / kWarp),
        blocks(2 * spec.cluster),
        block_bytes(kStaticSharedBytes + runtime::shared_bytes(spec)),
        memory(block_bytes * spec.cluster, char(0xA5)),
        stacks_(stacks) {}

  void run(uint32_t team, uint32_t rank_in_launch);

  void yield() { current->context.switch_to(scheduler_); }

  void wait_until_changed(const uint32_t& word, uint32_t from) {
    current->blocked_on = &word;
    current->blocked_at = from;
    if (word == from) yield();
    current->blocked_on = nullptr;
  }

  void pass(Barrier& barrier, uint32_t count) {
    const uint32_t passage = barrier.passed;
    if (++barrier.arrived == count) {
      barrier.arrived = 0;
      ++barrier.passed;
    }
    wait_until_changed(barrier.passed, passage);
  }

  size_t index() const { return current - fibers.data(); }
  size_t block() const { return index() / spec.block_threads(); }

 private:
  static void start();

  const runtime::Grid grid_;

 public:
  const Spec spec;
  const std::function<void()>& kernel;
  const Peers& peers;
  std::vector<Fiber> fibers;
  std::vector<Barrier> warps, blocks;
  Barrier everyone;
  const size_t block_bytes;
  std::vector<char> memory;
  Fiber* current = nullptr;
  bool paused = false;
  std::chrono::microseconds sleep = kShortestSleep;

 private:
  char* const* const stacks_;
  Context scheduler_;
};

thread_local Cluster* cluster;

void Cluster::start() {
  cluster->kernel();
  cluster->current->done = true;
  cluster->yield();
}

void Cluster::run(uint32_t team, uint32_t rank_in_launch) {
  cluster = this;
  everyone = {};
  const uint32_t threads = spec.block_threads();
  for (uint32_t i = 0; i < fibers.size(); ++i) {
    Fiber& fiber = fibers[i] = {};
    fiber.place = {i % threads, threads, team * spec.cluster + i / threads, uint32_t(grid_.blocks),
                   rank_in_launch};
    fiber.context.prepare(stacks_[i], start);
  }
  std::vector<Identity> identities(warps.size());
  for (size_t i = 0; i < warps.size(); ++i) {
    identities[i].take(peers.rank + rank_in_launch, team * warps.size() + i);
  }
  for (size_t left = fibers.size(); left;) {
    bool ran = paused = false;
    for (Fiber& fiber : fibers) {
      if (fiber.done || (fiber.blocked_on && *fiber.blocked_on == fiber.blocked_at)) continue;
      current = &fiber;
      Identity& warp = identities[index() / kWarp];
      warp.enter();
      scheduler_.switch_to(fiber.context);
      warp.leave();
      ran = true;
      left -= fiber.done;
    }
    if (!ran) fault("some threads never reach a barrier or a shuffle");
    if (!paused) continue;
    std::this_thread::sleep_for(sleep);
    sleep = std::min(sleep * 3 / 2, kShortestSleep * spec.world);
  }
}

std::atomic<uint32_t> last_fingerprint;

// For a kernel whose clusters wait for no others.
void run_in_turn(const std::function<void()>& kernel, const Spec& spec, const runtime::Grid& grid) {
  const Stacks stacks(0, spec.threads * spec.cluster);
  const Peers none{};
  Cluster one(kernel, spec, grid, none, stacks.from(0));
  const int teams = grid.blocks / spec.cluster;
  for (int i = 0; i < teams * grid.ranks; ++i) one.run(i % teams, i / teams);
}

using Entry = void (*)(const void*);

void run(Entry entry, const Spec& spec, const runtime::Grid& grid, const void* given) {
  if (spec.threads % kWarp || spec.threads > spec.resident) fault("a bad block size");
  const std::function<void()> body = [&] { entry(given); };
  if (spec.world == 1) return run_in_turn(body, spec, grid);
  const Params& params = *static_cast<const Params*>(given);
  const int teams = grid.blocks / spec.cluster;
  const size_t fibers = spec.block_threads() * spec.cluster;
  const int resident = multiprocessors * spec.resident;
  if (grid.blocks * grid.ranks * spec.threads > resident) fault("the grid is not co-resident");
  const Stacks stacks(params.peers.rank, fibers * teams * grid.ranks);
  last_fingerprint.store(params.peers.fingerprint, std::memory_order_relaxed);
  if (before_kernel) before_kernel(params, spec.world);
  std::vector<std::jthread> threads;
  const int at_once = room[params.peers.rank].load(std::memory_order_relaxed);
  for (int i = 0; i < teams * grid.ranks; ++i) {
    if (at_once && i >= at_once) threads[i - at_once].join();
    threads.emplace_back([&, i] {
      // On the heap, where ThreadSanitizer forgets a barrier's history when it is freed.
      std::make_unique<Cluster>(body, spec, grid, params.peers, stacks.from(i * fibers))
          ->run(i % teams, i / teams);
    });
  }
  threads.clear();
  if (after_kernel) after_kernel(params, spec.world);
}

// Launches that have not finished, on the null stream and on any.
std::atomic<int> in_background, in_flight;

// Each rank has a null stream of its own. This gives the end of its last launch, if there is one.
std::future<void> follow(const Peers& peers, std::future<void> end) {
  static auto& mutex = *new std::mutex;
  static auto& ends = *new std::map<std::pair<const char*, uint32_t>, std::future<void>>;
  std::lock_guard lock(mutex);
  return std::exchange(ends[{peers.workspaces, peers.rank}], std::move(end));
}

void wait_for_zero(const std::atomic<int>& count) {
  while (count) std::this_thread::sleep_for(std::chrono::microseconds(200));
}

}  // namespace

void (*before_kernel)(const Params&, int);
void (*after_kernel)(const Params&, int);

#ifdef CAR_THREAD_SANITIZER
void publish(const void* token) { __tsan_release(const_cast<void*>(token)); }
void observe(const void* token) { __tsan_acquire(const_cast<void*>(token)); }
#else
void publish(const void*) {}
void observe(const void*) {}
#endif

const Place& place() { return cluster->current->place; }

const uint32_t* gather_warp(uint32_t value) {
  Barrier& warp = cluster->warps[cluster->index() / kWarp];
  uint32_t* values = warp.values[warp.passed & 1];
  values[cluster->index() % kWarp] = value;
  cluster->pass(warp, kWarp);
  return values;
}

bool any_in_block(bool condition, bool with_signaller) {
  Barrier& block = cluster->blocks[2 * cluster->block() + with_signaller];
  uint32_t& any = block.values[block.passed & 1][0];
  any = (block.arrived && any) || condition;
  publish(&any);
  cluster->pass(block, with_signaller ? place().threads : cluster->spec.threads);
  observe(&any);
  return any;
}

void cluster_arrive() {
  publish(&cluster->everyone);
  if (++cluster->everyone.arrived == cluster->fibers.size()) ++cluster->everyone.passed;
}

void cluster_wait() {
  cluster->wait_until_changed(cluster->everyone.passed, 0);
  observe(&cluster->everyone);
}

void pause() {
  cluster->paused = true;
  cluster->yield();
}

char* block_memory() { return cluster->memory.data() + cluster->block() * cluster->block_bytes; }
char* dynamic_block_memory() { return block_memory() + kStaticSharedBytes; }

char* in_block(const void* address, int block) {
  const auto offset = static_cast<const char*>(address) - block_memory();
  return cluster->memory.data() + block * cluster->block_bytes + offset;
}

void start_copy(char* to, const char* from) {
  if (to < dynamic_block_memory() || to >= block_memory() + cluster->block_bytes) {
    fault("a copy outside the block's memory");
  }
  Copy& copy = cluster->current->copies.emplace_back(to, from, cluster->current->groups);
  std::memcpy(copy.early.data(), from, kWordBytes);
}

void end_copies() { ++cluster->current->groups; }

void wait_for_copies(int groups_left) {
  std::erase_if(cluster->current->copies, [&](const Copy& copy) {
    if (copy.group >= cluster->current->groups - groups_left) return false;
    // A GPU may read it at any time in between, so a source that has changed gives nonsense.
    const bool same = !std::memcmp(copy.early.data(), copy.from, kWordBytes);
    same ? std::memcpy(copy.to, copy.from, kWordBytes) : std::memset(copy.to, 0x7B, kWordBytes);
    return true;
  });
}

bool note_store(const void* address, int bytes) {
  cluster->sleep = kShortestSleep;
  const Peers& peers = cluster->peers;
  const uint32_t rank = peers.rank + place().rank_in_launch;
  const uint64_t to =
      uint64_t(static_cast<const char*>(address) - peers.workspaces) / peers.workspace_bytes;
  if (to >= uint64_t(cluster->spec.world)) fault("a store outside the workspaces");
  if (to == rank) return true;
  sent_bytes[rank].fetch_add(bytes, std::memory_order_relaxed);
  const bool in_line = (uintptr_t(address) - place().thread * bytes) % kLineBytes == 0;
  if (!in_line) stray_bytes[rank].fetch_add(bytes, std::memory_order_relaxed);
  return int(place().thread / kWarp) != lost_warp.load(std::memory_order_relaxed);
}

void note_prefetch(const char* from, uint32_t bytes) {
  std::lock_guard lock(prefetches_mutex);
  prefetches.push_back({uintptr_t(from), uintptr_t(from + bytes)});
}

static std::atomic<uint64_t> launches, last_to_release;

void note_release() {
  last_to_release.store(launches.load(std::memory_order_relaxed), std::memory_order_relaxed);
}

void fault(const char* what) {
  std::fprintf(stderr, "emulated GPU fault: %s\n", what);
  std::abort();
}

// The payload that a rank has stored into other ranks' workspaces.
extern "C" __attribute__((visibility("default"))) uint64_t emulated_sent_bytes(int rank) {
  return sent_bytes[rank];
}

// The part of that which did not lie beside the neighbouring lanes' words, in whole lines.
extern "C" __attribute__((visibility("default"))) uint64_t emulated_stray_bytes(int rank) {
  return stray_bytes[rank];
}

extern "C" __attribute__((visibility("default"))) void emulated_leave_room(int rank, int clusters) {
  room[rank] = clusters;
}

extern "C" __attribute__((visibility("default"))) void emulated_lose_warp(int warp) {
  lost_warp = warp;
}

extern "C" __attribute__((visibility("default"))) void emulated_set_multiprocessors(int count) {
  multiprocessors = count;
}

// Takes the start and the end of one prefetched range, if any is left.
extern "C" __attribute__((visibility("default"))) bool emulated_take_prefetch(uint64_t* range) {
  std::lock_guard lock(prefetches_mutex);
  if (prefetches.empty()) return false;
  std::ranges::copy(prefetches.back(), range);
  prefetches.pop_back();
  return true;
}

// How many kernels have been launched since one let the next start early.
extern "C" __attribute__((visibility("default"))) uint64_t emulated_launches_since_release() {
  return launches - last_to_release;
}

// What the ranks of the latest exchange compared.
extern "C" __attribute__((visibility("default"))) uint32_t emulated_last_fingerprint() {
  return last_fingerprint;
}

}  // namespace car::machine

namespace car::runtime {

using namespace machine;

uintptr_t context() { return 0; }
Device describe() { return {90, multiprocessors, true}; }

// An image is a shared library, whose undefined symbols are this file's and instructions.cc's.
Function load(const std::string& image, const std::string& name, const Spec&) {
  std::string path = std::filesystem::temp_directory_path() / "kernel-XXXXXX";
  close(mkstemp(path.data()));
  std::ofstream(path) << image;
  void* library = dlopen(path.c_str(), RTLD_NOW);
  std::filesystem::remove(path);
  if (!library) throw std::runtime_error(dlerror());
  return dlsym(library, name.c_str());
}

// On the null stream a launch returns at once, so that one thread can start every rank. On any
// other it runs in the calling thread, as XLA's CPU runtime expects of a custom call.
void launch(Function function, const Spec& spec, const Grid& grid, const void* params,
            void* stream) {
  const Entry entry = reinterpret_cast<Entry>(function);
  launches.fetch_add(1, std::memory_order_relaxed);
  ++in_flight;
  if (stream) {
    // That runtime may start independent calls at once, where a GPU's stream would take turns.
    static auto& turns = *new std::mutex;
    std::unique_lock turn(turns, std::defer_lock);
    if (grid.ranks > 1) turn.lock();
    run(entry, spec, grid, params);
    --in_flight;
    return;
  }
  if (spec.rows == Rows::kLeaves || spec.box_rows) fault("other parameters on the null stream");
  ++in_background;
  const Params kept = *static_cast<const Params*>(params);
  std::promise<void> done;
  std::future<void> before = follow(kept.peers, done.get_future());
  std::thread([=, done = std::move(done), before = std::move(before)]() mutable {
    if (before.valid()) before.wait();
    run(entry, spec, grid, &kept);
    done.set_value();
    --in_background;
    --in_flight;
  }).detach();
}

bool is_capturing(void*) { return false; }

// A launch on any stream but the null one has ended when it returns.
void* create_urgent_stream() { return &in_flight; }
void* create_event() { return nullptr; }
void record(void*, void*) {}
void wait(void*, void*) {}

void fill(void* to, int byte, size_t bytes) {
  wait_for_zero(in_background);
  std::memset(to, byte, bytes);
}

void copy(void* to, const void* from, size_t bytes) {
  wait_for_zero(in_background);
  std::memcpy(to, from, bytes);
}

void synchronize() { wait_for_zero(in_flight); }
void* allocate_mapped(size_t bytes) { return std::calloc(1, bytes); }

}  // namespace car::runtime
