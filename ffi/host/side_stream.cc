#include "host/side_stream.h"

#include <algorithm>
#include <map>
#include <utility>

#include "host/runtime.h"

namespace car {
namespace {

// For each label, the starts' buffers less the finishes'.
struct Expected {
  const SideStream* device = nullptr;
  int64_t run_id = 0;
  std::map<size_t, size_t> balances;
};

thread_local Expected expected;

}  // namespace

SideStream::Pair::Pair(int64_t run, std::string_view name, std::vector<const char*> addresses)
    : run_id(run), label(std::hash<std::string_view>()(name)) {
  std::ranges::sort(addresses);
  const size_t distinct = std::ranges::unique(addresses).begin() - addresses.begin();
  buffers = std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(addresses.data()), distinct * sizeof(const char*)});
}

SideStream& SideStream::of(int ordinal) {
  static std::mutex mutex;
  static auto& all = *new std::map<int, SideStream>;  // XLA's threads may outlive static objects
  std::lock_guard lock(mutex);
  return all[ordinal];
}

void SideStream::add(const Pair& pair, size_t buffers) const {
  if (expected.device != this || expected.run_id != pair.run_id) expected = {this, pair.run_id, {}};
  expected.balances[pair.label] += buffers;
}

bool SideStream::is_finished_later(const Pair& pair) const {
  const auto balance = expected.balances.find(pair.label);
  return expected.device == this && expected.run_id == pair.run_id &&
         balance != expected.balances.end() && balance->second == 0;
}

void* SideStream::event_on(void* stream) {
  if (spare_events_.empty()) spare_events_.push_back(runtime::create_event());
  void* event = spare_events_.back();
  runtime::record(event, stream);
  spare_events_.pop_back();
  return event;
}

void SideStream::wait(void* stream, void* event) {
  spare_events_.push_back(event);
  runtime::wait(stream, event);
}

bool SideStream::start(void* main, const Pair& pair,
                       const std::function<void(void* stream)>& launch) {
  std::lock_guard lock(mutex_);
  if (!stream_) stream_ = runtime::create_urgent_stream();
  wait(stream_, event_on(main));
  launch(stream_);
  if (!is_finished_later(pair)) {
    wait(main, event_on(stream_));
    return false;
  }
  started_.push_back({pair.buffers, event_on(stream_)});
  return true;
}

void SideStream::finish(void* main, const Pair& pair) {
  std::lock_guard lock(mutex_);
  std::erase_if(started_, [&](const Started& each) {
    if (each.buffers == pair.buffers) wait(main, each.ended);
    return each.buffers == pair.buffers;
  });
}

void SideStream::finish_all(void* main) {
  std::lock_guard lock(mutex_);
  for (const Started& each : std::exchange(started_, {})) wait(main, each.ended);
}

}  // namespace car
