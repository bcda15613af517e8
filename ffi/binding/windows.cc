#include "binding/windows.h"

#include <sstream>

namespace car::binding {

Windows::Windows(AttributeReader& read) {
  std::istringstream text(read.text({.name = "windows", .otherwise = ""}));
  for (Window w; !(text >> std::ws).eof(); windows_.push_back(w)) {
    require(bool(text >> w.place >> w.first >> w.count), "windows must hold triples of numbers");
  }
}

void Windows::narrow(std::span<Buffer> buffers) const {
  for (const Window& w : windows_) {
    require_within("a window's place", w.place, 0, int64_t(buffers.size()) - 1);
    Buffer& buffer = buffers[w.place];
    require(buffer.element <= Element::kFloat32, "a window is of floats of 16 or 32 bits");
    require_within("a window's first element", w.first, 0, buffer.count);
    require_within("a window's length", w.count, 0, buffer.count - w.first);
    buffer.data += w.first * (buffer.element == Element::kFloat32 ? 4 : 2);
    buffer.count = w.count;
  }
}

}  // namespace car::binding
