#include "binding/roles.h"

#include <algorithm>
#include <iterator>
#include <sstream>
#include <stdexcept>

namespace car::binding {
namespace {

std::vector<std::string> words_of(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

}  // namespace

Roles::Roles(AttributeReader& read) {
  const auto stacked = words_of(read.text({.name = "stacked", .otherwise = ""}));
  for (const std::string& name : words_of(read.text({.name = "operands"}))) {
    listed_.push_back({name, false, std::ranges::count(stacked, name) > 0});
  }
  operands_ = listed_.size();
  const auto single = words_of(read.text({.name = "single", .otherwise = ""}));
  for (const std::string& name : words_of(read.text({.name = "results"}))) {
    listed_.push_back({name, true, std::ranges::count(single, name) == 0});
  }
}

Role Roles::claim(Role role) {
  for (size_t i = 0; i < listed_.size(); ++i) {
    Listed& listed = listed_[i];
    if (listed.name != role.name || listed.is_result != role.is_result) continue;
    if (role) throw std::invalid_argument(role.in_words() + " is listed twice");
    listed.claimed = true;
    role.index = i;
    role.stacked = listed.stacked;
  }
  return role;
}

void Roles::require_all_claimed() const {
  for (const Listed& listed : listed_) {
    if (listed.claimed) continue;
    throw std::invalid_argument(Role{listed.name, listed.is_result}.in_words() + " is unknown");
  }
}

}  // namespace car::binding
