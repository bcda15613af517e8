"""Rank 3 is killed between calls. The others are told so in time, and go on without it."""

import os
import signal
import time

import jax
import numpy as np
import pytest

import jax_custom_ar as car
from tests import scenarios
from tests.support import routes, ways
from tests.support.ways import AXIS


def total(x):
    return car.all_reduce(x, AXIS, strategy="deterministic")


def main():
    way = scenarios.begin()
    shape = (4, 4096 if way.kernels == "cuda" else 256)
    group = ways.Ranks(way, 4, workspace_bytes=4 << 20)
    program, arguments = group.jit(total), group.put([routes.holding(shape=shape)])
    routes.assert_all(group.fetch(program(*arguments)), 10)
    routes.rendezvous(group)
    group.connection = car.connect(group.mesh, AXIS, timeout=1, workspace_bytes=4 << 20)
    if jax.process_index() == 3:
        time.sleep(0.2)  # Its peers may still be reading its last word of `connect`.
        os.kill(os.getpid(), signal.SIGKILL)

    started = time.monotonic()
    assert np.isnan(group.fetch(program(*arguments)).astype(np.float32)).all()
    with pytest.raises(car.CollectiveError, match=r"rank 3 did not start call \d+ \(all_reduce"):
        group.connection.check()
    assert time.monotonic() - started < 3
    epochs = group.connection.epochs()
    with pytest.raises(routes.CALL_FAILED, match="CollectiveError: rank 3 did not start"):
        group.fetch(program(*arguments))
    assert group.connection.epochs() == epochs, "a later call launched a kernel"
    group.connection.close()

    survivors = ways.Ranks(way, 3, workspace_bytes=4 << 20)
    with survivors.kernels_ran():
        routes.assert_all(survivors.run(total, [routes.holding((1, 2, 3), shape)]), 6)
    survivors.connection.close()
    routes.rendezvous(survivors)
    scenarios.passed()
    # JAX's own shutdown would wait for the dead process. Process 0 serves the others, so goes last.
    time.sleep(1.5 * (jax.process_index() == 0))
    os._exit(0)


if __name__ == "__main__":
    main()
