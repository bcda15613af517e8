// The XLA FFI handlers, as the untyped pointers that Python registers.
#pragma once

namespace car {

struct Handlers {
  void *instantiate, *initialize, *execute;
  void *site_type_id, *site_type_info;
};

Handlers handlers();

// Of the same call on the side stream, with the same type of site, and of the wait for it. The last
// operand and the last result of each are tickets, which nothing reads or writes.
Handlers start_handlers();
Handlers finish_handlers();

// Of a matmul that leaves the side stream some multiprocessors. It has tickets too, and only
// `execute`.
Handlers product_handlers();

// Of the custom call that is a barrier for a process's devices. It has no `initialize`.
Handlers barrier_handlers();

}  // namespace car
