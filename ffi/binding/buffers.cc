#include "binding/buffers.h"

#include <algorithm>
#include <stdexcept>

namespace car::binding {
namespace {

int bits_of(Element element) {
  using enum Element;
  if (element == kE2m1) return 4;
  if (element == kE4m3 || element == kE8m0 || element == kInt8 || element == kBool) return 8;
  return element == kBfloat16 || element == kFloat16 ? 16 : 32;
}

[[noreturn]] void fail(const Role& role, const std::string& problem) {
  throw std::invalid_argument(role.in_words() + " " + problem);
}

}  // namespace

Tensor Buffers::tensor(const Role& role, Element wanted, int64_t count, int alignment) const {
  if (!role) return {};
  const Buffer& b = buffers_[role.index];
  if (b.element != wanted) fail(role, "has the wrong dtype");
  if (b.count != count * copies(role)) {
    fail(role, "has " + std::to_string(b.count) + " elements, but the call needs " +
                   std::to_string(count * copies(role)));
  }
  alignment = std::max({alignment, bits_of(wanted) / 8, 1});
  if (reinterpret_cast<uintptr_t>(b.data) % alignment) fail(role, "is not aligned");
  return {b.data, copies(role) > 1 ? uint64_t(count) * bits_of(wanted) / 8 : 0};
}

std::span<const char> Buffers::bytes(const Role& role) const {
  if (!role) return {};
  const Buffer& b = buffers_[role.index];
  if (b.element == Element::kOther) fail(role, "has the wrong dtype");
  return {b.data, size_t(b.count * bits_of(b.element) / 8)};
}

Tensor Buffers::floats(const Role& role, Dtype dtype, int64_t count, Stored& stored) const {
  const bool is_float = element(role) == Element::kFloat32;
  stored = is_float && dtype != Dtype::kFloat32 ? Stored::kWider : Stored::kAsX;
  return tensor(role, is_float ? Element::kFloat32 : element_of(dtype), count);
}

}  // namespace car::binding
