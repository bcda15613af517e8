#include "binding/migration.h"

#include <stdexcept>

namespace car::binding {

Attributes migrated(Attributes stored) {
  AttributeReader read({stored.begin(), stored.end()});
  const int64_t version = read.integer({.name = "version", .least = 1, .most = INT32_MAX});
  if (version > kVersion) {
    throw std::invalid_argument("this program uses version " + std::to_string(version) +
                                " of the custom call, and this library reads version " +
                                std::to_string(kVersion) + "; upgrade jax_custom_ar");
  }
  // Versions 2 and 3 only added attributes and roles. A call that lacks those gets defaults that
  // mean what it always meant.
  stored.erase("version");
  return stored;
}

}  // namespace car::binding
