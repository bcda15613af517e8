"""The first calls of a process, with one rank 2 s late."""

import jax.numpy as jnp

import jax_custom_ar as car
from tests import scenarios
from tests.support import routes, ways


def main():
    way = scenarios.begin()
    group = ways.Ranks(way, 4, **routes.CONNECT_OPTIONS)
    arguments = group.put([routes.holding(shape=(4, 4096 if way.kernels == "cuda" else 256))])
    for index, mix in enumerate(routes.mixes(group)):

        def fn(x, mix=mix, late=index == 0):
            x = routes.oversleep(group, x, 1, 2.0) if late else x
            for route in mix:
                # Each of XLA's kernels and ours runs for the first time, behind a waiting peer.
                total = route.total(x, 10)
                x += jnp.tanh(car.rms_norm(total).norm - 1)
            return total, x

        program = routes.compile_for(group, mix, fn, arguments)
        routes.rendezvous(group)
        routes.sleep_as(group, 1, 2.0 * (index == 0))
        with group.kernels_ran(len(mix)):
            routes.assert_all(group.fetch(program(*arguments))[0], 10)
    scenarios.passed()


if __name__ == "__main__":
    main()
