#include "binding/attributes.h"

#include <algorithm>
#include <bit>
#include <stdexcept>

namespace car::binding {
namespace {

// Equal only for equal bits, which tells the two zeros apart.
std::string spelling(int64_t value) { return std::to_string(value); }
std::string spelling(float value) { return std::to_string(std::bit_cast<uint32_t>(value)); }
std::string spelling(const std::string& value) { return value; }

// FNV-1a, which unlike std::hash is the same in every build.
void mix(uint64_t& hash, const std::string& text) {
  for (unsigned char c : text + '\0') hash = (hash ^ c) * 0x100000001B3;
}

}  // namespace

void require(bool condition, const char* rule) {
  if (!condition) throw std::invalid_argument(rule);
}

void require_within(const char* name, int64_t value, int64_t least, int64_t most) {
  if (value >= least && value <= most) return;
  throw std::invalid_argument(name + (" is " + std::to_string(value)) + "; use " +
                              std::to_string(least) + " to " + std::to_string(most));
}

template <class Value>
Value AttributeReader::take(const char* name, const std::optional<Value>& otherwise,
                            const char* type) {
  const std::string what = std::string("the attribute ") + name;
  const auto given = unread_.extract(name);
  if (!given && otherwise) return *otherwise;
  if (!given) throw std::invalid_argument(what + " is missing");
  const Value* value = std::get_if<Value>(&given.mapped());
  if (!value) throw std::invalid_argument(what + " is mistyped; it must be " + type);
  if (!otherwise || spelling(*value) != spelling(*otherwise)) {
    mix(identity_, name);
    mix(identity_, spelling(*value));
  }
  return *value;
}

int64_t AttributeReader::integer(const attribute::Integer& declared) {
  const int64_t value = take(declared.name, declared.otherwise, "an int64");
  require_within(declared.name, value, declared.least, declared.most);
  return value;
}

float AttributeReader::real(const attribute::Real& declared) {
  return take<float>(declared.name, declared.otherwise, "a float32");
}

std::string AttributeReader::text(const attribute::Text& declared) {
  std::optional<std::string> otherwise;
  if (declared.otherwise) otherwise = declared.otherwise;
  return take(declared.name, otherwise, "a string");
}

int AttributeReader::choice(const attribute::Choice& declared) {
  const std::string value = text({declared.name, declared.names.front()});
  const auto found = std::ranges::find(declared.names, value);
  if (found != declared.names.end()) return found - declared.names.begin();
  throw std::invalid_argument(declared.name + (" is '" + value + "', which is unknown"));
}

void AttributeReader::require_all_read() const {
  if (unread_.empty()) return;
  throw std::invalid_argument("the attribute " + unread_.begin()->first + " is unknown");
}

}  // namespace car::binding
