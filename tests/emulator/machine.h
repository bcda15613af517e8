// A GPU made of CPU threads: an OS thread for each cluster, and a fiber for each of its threads.
#pragma once

#include <cstdint>

#include "params.h"

namespace car::machine {

struct Place {
  uint32_t thread, threads, block, blocks, rank_in_launch;
};

const Place& place();

// Both return once every thread of the warp or block has called.
const uint32_t* gather_warp(uint32_t value);
bool any_in_block(bool condition);

void cluster_arrive();
void cluster_wait();

// Lets other threads run, during a wait for memory to change.
void pause();

char* block_memory();
char* dynamic_block_memory();
// The place of `address` in the shared memory of another block of the cluster.
char* in_block(const void* address, int block);

// Called before every store to memory that peers share, to count what crosses a link.
void note_store(const void* address, int bytes);

[[noreturn]] void fault(const char* what);

}  // namespace car::machine
