// machine.h, and ffi/runtime.h on top of it.
#include "machine.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#include "runtime.h"

namespace car::machine {
namespace {

constexpr size_t kStackBytes = 64 << 10;
constexpr size_t kStaticSharedBytes = 4096;
constexpr int kMultiprocessors = 32;

std::atomic<uint64_t> sent_bytes[kMaxWorld];

struct Barrier {
  uint32_t arrived = 0, passed = 0;
  // What the threads brought, for this passage and the one before.
  uint32_t values[2][kWarp] = {};
};

struct Fiber {
  ucontext_t context;
  Place place;
  const uint32_t* blocked_on = nullptr;  // runs again once this differs from `blocked_at`
  uint32_t blocked_at = 0;
  bool done = false;
};

class Cluster {
 public:
  Cluster(const Kernel& kernel, const runtime::Grid& grid, const Params& params)
      : kernel_(kernel),
        grid_(grid),
        params(params),
        fibers(grid.threads * grid.cluster),
        warps(fibers.size() / kWarp),
        blocks(grid.cluster),
        block_bytes(kStaticSharedBytes + grid.shared_bytes),
        memory(block_bytes * grid.cluster, char(0xA5)),
        stacks_(
            static_cast<char*>(mmap(nullptr, fibers.size() * kStackBytes, PROT_READ | PROT_WRITE,
                                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))) {}
  ~Cluster() { munmap(stacks_, fibers.size() * kStackBytes); }

  void run(uint32_t team, uint32_t rank_in_launch);

  void yield() { swapcontext(&current->context, &scheduler_); }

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
  size_t block() const { return index() / grid_.threads; }

 private:
  static void start();

  const Kernel& kernel_;
  const runtime::Grid grid_;

 public:
  const Params& params;
  std::vector<Fiber> fibers;
  std::vector<Barrier> warps, blocks;
  Barrier everyone;
  const size_t block_bytes;
  std::vector<char> memory;
  Fiber* current = nullptr;
  bool paused = false;

 private:
  char* const stacks_;
  ucontext_t scheduler_;
};

thread_local Cluster* cluster;

void Cluster::start() {
  cluster->kernel_.function(cluster->params);
  cluster->current->done = true;
  cluster->yield();
}

void Cluster::run(uint32_t team, uint32_t rank_in_launch) {
  cluster = this;
  everyone = {};
  const uint32_t threads = grid_.threads;
  for (uint32_t i = 0; i < fibers.size(); ++i) {
    Fiber& fiber = fibers[i] = {};
    fiber.place = {i % threads, threads, team * grid_.cluster + i / threads, uint32_t(grid_.blocks),
                   rank_in_launch};
    getcontext(&fiber.context);
    fiber.context.uc_stack = {stacks_ + i * kStackBytes, 0, kStackBytes};
    makecontext(&fiber.context, start, 0);
  }
  for (size_t left = fibers.size(); left;) {
    bool ran = paused = false;
    for (Fiber& fiber : fibers) {
      if (fiber.done || (fiber.blocked_on && *fiber.blocked_on == fiber.blocked_at)) continue;
      current = &fiber;
      swapcontext(&scheduler_, &fiber.context);
      ran = true;
      left -= fiber.done;
    }
    if (!ran) fault("some threads never reach a barrier or a shuffle");
    if (paused) std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

void run(const Kernel& kernel, const runtime::Grid& grid, const Params& params) {
  if (grid.threads % kWarp || grid.threads > kernel.max_threads) fault("a bad block size");
  const int teams = grid.blocks / grid.cluster;
  if (kernel.key.exchange == ExchangeKind::kNone) {
    Cluster one(kernel, grid, params);
    for (int team = 0; team < teams; ++team) one.run(team, 0);
    return;
  }
  const int resident = kMultiprocessors * kernel.resident_threads;
  if (grid.blocks * grid.ranks * grid.threads > resident) fault("the grid is not co-resident");
  std::vector<std::jthread> threads;
  for (int i = 0; i < teams * grid.ranks; ++i) {
    threads.emplace_back([&, i] { Cluster(kernel, grid, params).run(i % teams, i / teams); });
  }
}

// Launches that have not finished, on the null stream and on any.
std::atomic<int> in_background, in_flight;

void wait_for_zero(const std::atomic<int>& count) {
  while (count) std::this_thread::sleep_for(std::chrono::microseconds(200));
}

}  // namespace

const Place& place() { return cluster->current->place; }

const uint32_t* gather_warp(uint32_t value) {
  Barrier& warp = cluster->warps[cluster->index() / kWarp];
  uint32_t* values = warp.values[warp.passed & 1];
  values[cluster->index() % kWarp] = value;
  cluster->pass(warp, kWarp);
  return values;
}

bool any_in_block(bool condition) {
  Barrier& block = cluster->blocks[cluster->block()];
  uint32_t& any = block.values[block.passed & 1][0];
  any = (block.arrived && any) || condition;
  cluster->pass(block, place().threads);
  return any;
}

void cluster_arrive() {
  if (++cluster->everyone.arrived == cluster->fibers.size()) ++cluster->everyone.passed;
}

void cluster_wait() { cluster->wait_until_changed(cluster->everyone.passed, 0); }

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

void note_store(const void* address, int bytes) {
  const Peers& peers = cluster->params.peers;
  const uint32_t rank = peers.rank + place().rank_in_launch;
  const uint64_t to =
      uint64_t(static_cast<const char*>(address) - peers.workspaces) / peers.workspace_bytes;
  if (to >= peers.world) fault("a store outside the workspaces");
  if (to != rank) sent_bytes[rank].fetch_add(bytes, std::memory_order_relaxed);
}

void fault(const char* what) {
  std::fprintf(stderr, "emulated GPU fault: %s\n", what);
  std::abort();
}

// The payload that a rank has stored into other ranks' workspaces.
extern "C" __attribute__((visibility("default"))) uint64_t emulated_sent_bytes(int rank) {
  return sent_bytes[rank];
}

}  // namespace car::machine

namespace car::runtime {

using namespace machine;

Device load(const KernelTable&) { return {kMultiprocessors, true}; }

// On the null stream a launch returns at once, so that one thread can start every rank. On any
// other it runs in the calling thread, as XLA's CPU runtime expects of a custom call.
void launch(const Kernel& kernel, const Grid& grid, const Params& params, void* stream) {
  ++in_flight;
  if (stream) {
    run(kernel, grid, params);
    --in_flight;
    return;
  }
  ++in_background;
  std::thread([=] {
    run(kernel, grid, params);
    --in_background;
    --in_flight;
  }).detach();
}

bool is_capturing(void*) { return false; }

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
int cuda_version() { return 13000; }

}  // namespace car::runtime
