// Lets a call take a run of an array's elements as a buffer, so that parts of the rows need no
// copy. The attribute `windows` has three numbers for each: the buffer's place, its first element,
// and how many there are. The rest of such a result is what an operand in its place held.
#pragma once

#include <span>
#include <vector>

#include "binding/buffers.h"

namespace car::binding {

class Windows {
 public:
  explicit Windows(AttributeReader& read);

  // Throws std::invalid_argument if one lies outside its buffer.
  void narrow(std::span<Buffer> buffers) const;

 private:
  struct Window {
    int64_t place, first, count;
  };

  std::vector<Window> windows_;
};

}  // namespace car::binding
