// What machine.cc runs a GPU's threads on: stacks, and switching between them.
#pragma once

#include <sys/mman.h>

#include <mutex>
#include <vector>

#include "machine.h"

#if defined(__x86_64__) && !defined(CAR_PORTABLE_FIBERS)
#define CAR_OWN_SWITCH
#else
#include <ucontext.h>
#endif

#ifdef CAR_THREAD_SANITIZER
#include <sanitizer/tsan_interface.h>
#endif

namespace car::machine {

// Not a power of two, or the tops of all stacks would compete for the same cache sets.
constexpr size_t kStackBytes = (64 << 10) + 832;
constexpr int kMostMultiprocessors = kMaxWorld;

#ifdef CAR_OWN_SWITCH
// swapcontext makes a system call for the signal mask, which costs more than most fibers' turns.
extern "C" void car_switch_stacks(void** save, void* resume);
asm(R"(
  .pushsection .text
car_switch_stacks:
  .irp name, rbp, rbx, r12, r13, r14, r15
  push %\name
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp name, r15, r14, r13, r12, rbx, rbp
  pop %\name
  .endr
  ret
  .popsection
)");

struct Context {
  void* top;

  // The six registers, `start` to return to, and a null return address for `start` itself.
  void prepare(char* stack, void (*start)()) {
    void** frame = reinterpret_cast<void**>(stack + kStackBytes) - 8;
    for (int i = 0; i < 8; ++i) frame[i] = i == 6 ? reinterpret_cast<void*>(start) : nullptr;
    top = frame;
  }

  void switch_to(Context& next) { car_switch_stacks(&top, next.top); }
};
#else
struct Context {
  ucontext_t state;

  void prepare(char* stack, void (*start)()) {
    getcontext(&state);
    state.uc_stack = {stack, 0, kStackBytes};
    makecontext(&state, start, 0);
  }

  void switch_to(Context& next) { swapcontext(&state, &next.state); }
};
#endif

// A launch's stacks. They are kept for later launches, because touching new pages is slow. Each
// rank has its own pool, since ThreadSanitizer would take a shared lock as ordering the ranks.
class Stacks {
 public:
  Stacks(uint32_t rank, size_t count) : pool_(pools_[rank]) {
    std::lock_guard lock(pool_.mutex);
    if (pool_.idle.size() < count) {
      const size_t more = count - pool_.idle.size();
      void* fresh = mmap(nullptr, more * kStackBytes, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
      if (fresh == MAP_FAILED) fault("there is no memory for the threads' stacks");
      for (size_t i = 0; i < more; ++i) {
        pool_.idle.push_back(static_cast<char*>(fresh) + i * kStackBytes);
      }
    }
    held_.assign(pool_.idle.end() - count, pool_.idle.end());
    pool_.idle.resize(pool_.idle.size() - count);
  }

  ~Stacks() {
    std::lock_guard lock(pool_.mutex);
    pool_.idle.insert(pool_.idle.end(), held_.begin(), held_.end());
  }

  char* const* from(size_t first) const { return held_.data() + first; }

 private:
  struct Pool {
    std::mutex mutex;
    std::vector<char*> idle;
  };

  static inline Pool* const pools_ = new Pool[kMaxWorld];  // launches may outlive static objects
  Pool& pool_;
  std::vector<char*> held_;
};

// A warp as a thread of its own to ThreadSanitizer, so that taking turns orders nothing.
#ifdef CAR_THREAD_SANITIZER
class Identity {
 public:
  // A rank keeps its identities for good: one that passed to another rank would order the two.
  void take(uint32_t rank, size_t warp) {
    static void* kept[kMaxWorld][kMostMultiprocessors * 2048 / kWarp];
    if (!kept[rank][warp]) kept[rank][warp] = __tsan_create_fiber(0);
    own_ = kept[rank][warp];
    publish(&own_);
    enter();
    observe(&own_);
    leave();
  }

  ~Identity() {
    enter();
    publish(&own_);
    leave();
    observe(&own_);
  }

  // A synchronising switch leaves history in the OS thread's stack, which other ranks reuse.
  void enter() { __tsan_switch_to_fiber(own_, __tsan_switch_to_fiber_no_sync); }
  void leave() { __tsan_switch_to_fiber(outer_, __tsan_switch_to_fiber_no_sync); }

 private:
  void* const outer_ = __tsan_get_current_fiber();
  void* own_ = nullptr;
};
#else
struct Identity {
  void take(uint32_t, size_t) {}
  void enter() {}
  void leave() {}
};
#endif

}  // namespace car::machine
