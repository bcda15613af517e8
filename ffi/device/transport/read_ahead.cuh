// Keeps a thread's next reads under way, in shared memory that no other thread touches. So a block
// has most of that memory in flight, and needs no barrier for it.
#pragma once

#include "device/team.cuh"

namespace car {

template <int kDepth>
class ReadAhead {
 public:
  // A read is any of its K words, and then `end`. There are always kDepth, even if empty.
  template <Evict kEvict = Evict::kNormally>
  CAR_DEVICE void read_if(bool wanted, int k, const char* from) const {
    ptx::start_copy_if<kEvict>(wanted, reinterpret_cast<char*>(&at(k)), from);
  }

  // In the place of a word that cannot be copied.
  CAR_DEVICE void put(int k, Word w) const { at(k).word = w; }

  CAR_DEVICE void end() {
    ptx::end_copies();
    next_ += K * kThreads;
    if (next_ >= first() + kDepth * K * kThreads) next_ -= kDepth * K * kThreads;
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

  CAR_DEVICE static Held* first() { return reinterpret_cast<Held*>(ptx::dynamic_block_memory()); }
  CAR_DEVICE Held& at(int k) const { return next_[k * kThreads]; }

  Held* next_ =
      reinterpret_cast<Held*>(ptx::for_copies(reinterpret_cast<char*>(first() + ptx::thread())));
};

}  // namespace car
