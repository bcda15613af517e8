// A device's second stream, on which exchanges run in turn while the program goes on.
//
// A start launches there, and its finish makes the program's stream wait. To XLA the start's
// buffers are in use only because the finish takes them too, and it may copy or drop one on the
// way. So before each run both say which buffers they got, and unless those agree the start itself
// waits.
#pragma once

#include <cstdint>
#include <functional>
#include <mutex>
#include <string_view>
#include <vector>

namespace car {

class SideStream {
 public:
  struct Pair {
    // `label` tells pairs apart as far as it can. `addresses` may repeat, and have any order.
    Pair(int64_t run_id, std::string_view label, std::vector<const char*> addresses);

    int64_t run_id;
    size_t label, buffers;
  };

  static SideStream& of(int ordinal);

  // Before a run, on the thread that will launch it.
  void expect_start(const Pair& pair) const { add(pair, pair.buffers); }
  void expect_finish(const Pair& pair) const { add(pair, -pair.buffers); }

  // Launches after all that `main` has so far. Returns whether `main` goes on meanwhile.
  bool start(void* main, const Pair& pair, const std::function<void(void* stream)>& launch);
  void finish(void* main, const Pair& pair);
  // For a run that ends early, since XLA then frees its buffers.
  void finish_all(void* main);

 private:
  struct Started {
    size_t buffers;
    void* ended;  // an event
  };

  void add(const Pair& pair, size_t buffers) const;
  bool is_finished_later(const Pair& pair) const;
  void* event_on(void* stream);
  void wait(void* stream, void* event);

  std::mutex mutex_;
  void* stream_ = nullptr;
  std::vector<Started> started_;
  std::vector<void*> spare_events_;
};

}  // namespace car
