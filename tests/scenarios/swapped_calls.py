"""Two processes make two calls of one shape in opposite orders, as threads that race may.

Nothing tells this from a program that means to add those values. XLA's `psum` pairs them too.
"""

import jax
from jax import lax

import jax_custom_ar as car
from tests import scenarios
from tests.support import routes, ways


def main():
    group = ways.Ranks(scenarios.begin(), 2, workspace_bytes=2 << 20)
    inputs = [routes.holding(values, (4, 256)) for values in ((1, 2), (10, 20))]
    inputs = inputs[:: -1 if jax.process_index() else 1]
    for total in (lax.psum, lambda x, axis: car.all_reduce(x, axis, strategy="one_shot")):
        program = group.compile(lambda x, total=total: total(x, ways.AXIS))
        for x, paired in zip(inputs, (1 + 20, 10 + 2), strict=True):
            routes.assert_all(program([x]), paired)
    group.connection.check()
    routes.rendezvous(group)
    scenarios.passed()


if __name__ == "__main__":
    main()
