// Keeps a thread's next reads under way, in shared memory that no other thread touches. So a block
// has most of that memory in flight, and needs no barrier for it.
#pragma once

#include "device/team.cuh"

namespace car {

template <int kDepth>
class ReadAhead {
 public:
  // A read is any of its K words, and then `end`. There are always kDepth, even if empty.
  CAR_DEVICE void read_if(bool wanted, int k, const char* from) const {
    ptx::start_copy_if<Evict::kNormally>(wanted, reinterpret_cast<char*>(&at(k)), from);
  }

  // The same, of words that are then the first to leave the cache.
  CAR_DEVICE void read_once_if(bool wanted, int k, const char* from) const {
    char* first = ptx::for_copies(reinterpret_cast<char*>(&at(0)));
    ptx::start_copy_if<Evict::kFirst>(wanted, first + k * kThreads * kWordBytes, from);
  }

  // In the place of a word that cannot be copied.
  CAR_DEVICE void put(int k, Word w) const { at(k).word = w; }

  CAR_DEVICE void end() {
    ptx::end_copies();
    turn_ = turn_ + 1 == kDepth ? 0 : turn_ + 1;
  }

  // The oldest read, whose room the next one takes. A word that it left out holds anything.
  CAR_DEVICE Words take() const {
    ptx::wait_for_copies<kDepth - 1>();
    Words words;
    CAR_UNROLL
    for (int k = 0; k < K; ++k) words[k] = at(k).word;
    return words;
  }

 private:
  struct alignas(kWordBytes) Held {
    Word word;
  };

  CAR_DEVICE Held& at(int k) const {
    Held* first = reinterpret_cast<Held*>(ptx::dynamic_block_memory()) + ptx::thread();
    return first[(turn_ * K + k) * kThreads];
  }

  uint32_t turn_ = 0;
};

}  // namespace car
