// Reads a custom call's attributes.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <variant>

// How an attribute is declared: its name, the value that it takes when absent, and what it may be.
namespace car::attribute {

// An int64.
struct Integer {
  const char* name;
  std::optional<int64_t> otherwise;  // it is required if this is empty
  int64_t least = 0, most = 1;
};

// A float32.
struct Real {
  const char* name;
  float otherwise;
};

// A string.
struct Text {
  const char* name;
  const char* otherwise;  // it is required if this is null
};

// A string that stands for an enumerator. `names` are in the enum's order, the default first.
struct Choice {
  const char* name;
  std::span<const char* const> names;
};

}  // namespace car::attribute

namespace car::binding {

// By name. std::monostate stands for any type that no attribute has.
using Attributes = std::map<std::string, std::variant<std::monostate, int64_t, float, std::string>>;

// Everything in this folder refuses a call by throwing std::invalid_argument, naming what is wrong.
void require(bool condition, const char* rule);
void require_within(const char* name, int64_t value, int64_t least, int64_t most);

class AttributeReader {
 public:
  explicit AttributeReader(Attributes attributes) : unread_(std::move(attributes)) {}

  // Each attribute is read once.
  int64_t integer(const attribute::Integer& declared);
  bool flag(const char* name) { return integer({.name = name, .otherwise = 0}); }
  float real(const attribute::Real& declared);
  std::string text(const attribute::Text& declared);
  int choice(const attribute::Choice& declared);

  void require_all_read() const;

  // A hash of the names and values that were read. Defaults are left out, so that it is the same
  // whether a call spells them or not.
  uint64_t identity() const { return identity_; }

 private:
  template <class Value>
  Value take(const char* name, const std::optional<Value>& otherwise, const char* type);

  Attributes unread_;
  uint64_t identity_ = 0xCBF29CE484222325;
};

}  // namespace car::binding
