"""Two processes run different programs, whose calls have the same shape and options."""

import os

import jax
import numpy as np
import pytest

import jax_custom_ar as car
from tests import scenarios
from tests.support import routes, ways


def whole(x):
    return car.all_reduce(x, ways.AXIS, strategy="one_shot")


def in_two_halves(x):
    pending, _ = car.all_reduce_start(x, ways.AXIS, strategy="one_shot")
    return car.all_reduce_finish(pending)


def main():
    way, first = scenarios.begin(), jax.process_index() == 0
    x = [routes.holding((1, 2), (4, 256))]

    def with_own_values_and_prints(x):
        if first and way.kernels == "emulated":  # GPU processes here have no CPU backend.
            jax.debug.print("{}", x.max())
        return whole(x * (1 if first else 3))

    group = ways.Ranks(way, 2, workspace_bytes=2 << 20)
    routes.assert_all(group.run(with_own_values_and_prints, x), 7)
    for fn in (
        lambda x: whole(x if first else x * x),
        lambda x: whole(x) if first else -whole(x),
        lambda x: in_two_halves(x if first else x * x),
    ):
        routes.rendezvous(group)
        group = ways.Ranks(way, 2, workspace_bytes=2 << 20)
        try:
            assert np.isnan(group.run(fn, x).astype(np.float32)).all()
        except routes.CALL_FAILED as error:
            assert "ranks disagree" in str(error)
        with pytest.raises(car.CollectiveError, match=r"ranks disagree about call .* in jit"):
            group.connection.check()
    routes.rendezvous(group)
    scenarios.passed()


if __name__ == "__main__":
    os.environ["JAX_CUSTOM_AR_OVERLAP"] = "1"
    main()
