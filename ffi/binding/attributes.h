// Reads a custom call's attributes, of any version up to ours.
#pragma once

#include <map>
#include <string>
#include <variant>

#include "shared/attribute_kinds.h"

namespace car::binding {

// Stored programs outlive the library. So a new version only adds attributes and roles, and a call
// that lacks them means what it always did.
constexpr int kVersion = 3;

// By name. std::monostate stands for any type that no attribute has.
using Attributes = std::map<std::string, std::variant<std::monostate, int64_t, float, std::string>>;

// Everything in this folder refuses a call by throwing std::invalid_argument, naming what is wrong.
void require(bool condition, const char* rule);
void require_within(const char* name, int64_t value, int64_t least, int64_t most);

class AttributeReader {
 public:
  explicit AttributeReader(Attributes attributes);

  // Each attribute is read once.
  int64_t integer(const attribute::Integer& declared);
  float real(const attribute::Real& declared);
  std::string text(const attribute::Text& declared);
  int choice(const attribute::Choice& declared);

  // Refuses `what` if the call states a version that is older.
  void require_version(int since, const std::string& what) const;
  void require_all_read() const;

  // A hash of the names and values that were read. Defaults are left out, so that it is the same
  // whether a call spells them or not.
  uint64_t identity() const { return identity_; }

 private:
  template <class Value>
  Value take(const char* name, const std::optional<Value>& otherwise, int since, const char* type);

  Attributes unread_;
  int64_t version_ = kVersion;
  uint64_t identity_ = 0xCBF29CE484222325;
};

}  // namespace car::binding
