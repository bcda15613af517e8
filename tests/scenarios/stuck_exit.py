"""A process ends while its kernel waits for a peer, or after a failure that it never looked at.

The argument says how: "unchecked", "exit", or Ctrl-C in "check" or in "block_until_ready".
"""

import os
import signal
import sys
import threading
import time

import jax
import numpy as np

from tests import scenarios
from tests.support import routes, ways


def main():
    way, ending = scenarios.begin(), sys.argv[3]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    group = ways.Ranks(way, 2, workspace_bytes=2 << 20, timeout=600)
    # Without the addition, XLA's CPU runtime would take it for cheap and run it in this thread.
    program = group.jit(lambda x: routes.ONE_SHOT.total(x + x, 6))
    arguments = group.put([routes.holding((1, 2), (4, 256))])
    routes.assert_all(group.fetch(program(*arguments)), 6)
    routes.put_out_of_step(group, 1, 0.05 if ending == "unchecked" else 600.0)
    native = routes.workspace(group).native
    handled = native.handled_calls

    if ending == "unchecked":
        assert np.isnan(group.fetch(program(*arguments)).astype(np.float32)).all()
        return
    result = program(*arguments)
    while native.handled_calls == handled:
        time.sleep(0.01)
    if ending != "exit":
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        group.connection.check() if ending == "check" else jax.block_until_ready(result)


if __name__ == "__main__":
    main()
