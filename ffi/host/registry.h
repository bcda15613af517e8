// The process's table from (logical group, device) to a rank of a Group, and what it knows of each
// device. Compiled programs hold only the logical group's key.
#pragma once

#include <string>
#include <vector>

#include "host/group.h"

namespace car::registry {

struct Member {
  Group* group = nullptr;
  int rank = 0;
  uint32_t partition = 0;
};

// The first call for an ordinal needs its context to be current.
const runtime::Device& device(int ordinal);
// Those that have been asked for.
std::vector<int> ordinals();

// The newest entry wins, so that a program attaches to the connection that lowering last saw.
void add(const std::string& key, int ordinal, Member member);
void prefer(const Group* group);

// Records that these ranks connected but have no peer memory.
void refuse(const std::string& key, int ordinal, const std::string& reason);

// Throws, saying what to do, unless there is an open group.
Member find(const std::string& key, int ordinal);

std::atomic<bool>& dependent_launch_allowed();

}  // namespace car::registry
