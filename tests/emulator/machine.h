// A GPU made of CPU threads: an OS thread for each cluster, and a fiber for each of its threads.
#pragma once

#include "shared/params.h"

namespace car::machine {

constexpr unsigned kStaticSharedBytes = 8192;

struct Place {
  uint32_t thread, threads, block, blocks, rank_in_launch;
};

const Place& place();

// Both return once every thread of the warp or block has called.
const uint32_t* gather_warp(uint32_t value);
bool any_in_block(bool condition, bool with_signaller = false);

void cluster_arrive();
void cluster_wait();

// Lets other threads run, during a wait for memory to change.
void pause();

char* block_memory();
char* dynamic_block_memory();
// The place of `address` in the shared memory of another block of the cluster.
char* in_block(const void* address, int block);

// A copy of a word into shared memory lands as late as it may: when its thread waits for its group.
void start_copy(char* to, const char* from);
void end_copies();
void wait_for_copies(int groups_left);

// Called before every store to memory that peers share, to count what crosses a link. Returns
// whether the store arrives.
bool note_store(const void* address, int bytes);

// Keeps the range for the tests, since a prefetch has no other effect.
void note_prefetch(const char* from, uint32_t bytes);

// Called when a kernel lets the next one start, which has no other effect here.
void note_release();

// Tell ThreadSanitizer that what a warp did before `publish` precedes what another does after
// `observe` of the same token. Without it they do nothing.
void publish(const void* token);
void observe(const void* token);

// If set, the launching thread calls these around each kernel.
extern void (*before_kernel)(const Params&, int world);
extern void (*after_kernel)(const Params&, int world);

[[noreturn]] void fault(const char* what);

}  // namespace car::machine
