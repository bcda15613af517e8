// Stored programs outlive the library. This is the only code that knows their versions.
#pragma once

#include "binding/attributes.h"

namespace car::binding {

constexpr int kVersion = 3;

// A call of any released version, as today's without its `version`. It refuses any other.
Attributes migrated(Attributes stored);

}  // namespace car::binding
