#include "host/registry.h"

#include <algorithm>
#include <stdexcept>
#include <vector>

namespace car::registry {
namespace {

struct Entry {
  std::string key;
  int ordinal;
  Member member;
  std::string refusal;
};

std::mutex mutex;
std::vector<Entry>& entries = *new std::vector<Entry>;  // XLA's threads may outlive static objects

auto& devices = *new std::map<int, runtime::Device>;

void put(Entry entry) {
  std::lock_guard lock(mutex);
  std::erase_if(entries, [&](const Entry& e) {
    return e.key == entry.key && e.ordinal == entry.ordinal &&
           (!e.member.group || e.member.group == entry.member.group);
  });
  entries.push_back(std::move(entry));
}

}  // namespace

const runtime::Device& device(int ordinal) {
  std::lock_guard lock(mutex);
  const auto found = devices.find(ordinal);
  return found != devices.end() ? found->second
                                : devices.emplace(ordinal, runtime::describe()).first->second;
}

std::vector<int> ordinals() {
  std::lock_guard lock(mutex);
  std::vector<int> found;
  for (const auto& [ordinal, _] : devices) found.push_back(ordinal);
  return found;
}

void add(const std::string& key, int ordinal, Member member) { put({key, ordinal, member, ""}); }

void refuse(const std::string& key, int ordinal, const std::string& reason) {
  put({key, ordinal, {}, reason});
}

void prefer(const Group* group) {
  std::lock_guard lock(mutex);
  std::ranges::stable_partition(entries, [&](const Entry& e) { return e.member.group != group; });
}

Member find(const std::string& key, int ordinal) {
  std::lock_guard lock(mutex);
  bool was_connected = false;
  for (auto e = entries.rbegin(); e != entries.rend(); ++e) {
    if (e->key != key || e->ordinal != ordinal) continue;
    if (!e->member.group) {
      throw std::runtime_error("this program was compiled for peer memory, which its ranks lack (" +
                               e->refusal + "); recompile it while they are connected");
    }
    if (e->member.group->is_open()) return e->member;
    was_connected = true;
  }
  const std::string call = key.starts_with("vmap/") ? "connect_vmap(" + key.substr(5) + ", device)"
                                                    : std::string("connect(mesh, axis_name)");
  throw std::runtime_error(
      (was_connected ? "the connection of device " : "there is no connection for device ") +
      std::to_string(ordinal) + (was_connected ? " is closed" : "") + "; call jax_custom_ar." +
      call + " before running this program");
}

std::atomic<bool>& dependent_launch_allowed() {
  static std::atomic<bool> allowed = true;
  return allowed;
}

}  // namespace car::registry
