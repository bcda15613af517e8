"""A process ends while its kernel waits for a peer, or after a failure that it never looked at.

The argument says how. After a failure: "unchecked", "hidden" by another exception, with its
"own_status", or "told". During a wait: "exit", or Ctrl-C in "check" or in "block_until_ready".
"""

import atexit
import contextlib
import os
import signal
import sys
import threading
import time

import jax
import numpy as np

# Handlers run last to first, so this one follows the library's.
atexit.register(print, "the program's own exit handler ran")

from tests import scenarios  # noqa: E402
from tests.support import routes, ways  # noqa: E402


def main():
    way, ending = scenarios.begin(), sys.argv[3]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    group = ways.Ranks(way, 2, workspace_bytes=2 << 20, timeout=600)
    # Without the addition, XLA's CPU runtime would take it for cheap and run it in this thread.
    program = group.jit(lambda x: routes.ONE_SHOT.total(x + x, 6))
    arguments = group.put([routes.holding((1, 2), (4, 256))])
    routes.assert_all(group.fetch(program(*arguments)), 6)
    fails = ending in ("unchecked", "hidden", "own_status", "told")
    routes.put_out_of_step(group, 1, 0.05 if fails else 600.0)
    native = routes.workspace(group).native
    handled = native.handled_calls

    if fails:
        assert np.isnan(group.fetch(program(*arguments)).astype(np.float32)).all()
        if ending == "hidden":
            with contextlib.suppress(KeyError), group.connection:
                raise KeyError
        if ending == "told":
            routes.discard(group)
        sys.exit(7 if ending == "own_status" else 0)
    result = program(*arguments)
    while native.handled_calls == handled:
        time.sleep(0.01)
    if ending != "exit":
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        group.connection.check() if ending == "check" else jax.block_until_ready(result)


if __name__ == "__main__":
    main()
