// The XLA FFI handlers, as the untyped pointers that Python registers.
#pragma once

namespace car {

struct Handlers {
  void *instantiate, *initialize, *execute;
  void *site_type_id, *site_type_info;
};

Handlers handlers();

// Of the custom call that is a barrier for a process's devices. It has no `initialize`.
Handlers barrier_handlers();

}  // namespace car
