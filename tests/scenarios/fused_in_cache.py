"""A plain-`jit` layer with and without `fuse`, never connected by hand: "store" or "load".

Loading must find every program in JAX's compilation cache, and each must be the right one.
"""

import collections
import gc
import sys

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_custom_ar as car
from tests import scenarios
from tests.support.unfused import rms_norm


def check(kind, events):
    # Two orders of the devices, so that each must be connected.
    devices = jax.devices()[:: 1 if kind is AxisType.Auto else -1]
    mesh = Mesh(np.array(devices), ("tp",), (kind,))
    out = NamedSharding(mesh, P()) if kind is AxisType.Explicit else None

    def layer(a, w):
        z = jax.numpy.matmul(a, w, out_sharding=out)
        return rms_norm(z, eps=0), z

    def ones(shape, *spec):
        sharding, array = NamedSharding(mesh, P(*spec)), np.ones(shape, np.float32)
        return jax.make_array_from_callback(shape, sharding, lambda index: array[index])

    args = ones((2, 16), None, "tp"), ones((16, 64), "tp")
    if jax.process_index() == 0:  # Alone, so it must wait for nobody.
        assert len(car.fuse(layer).report(*args).fused) == 1
    for fn, ours in ((jax.jit(layer), False), (car.fuse(jax.jit(layer)), True)):
        events.clear()
        program = fn.lower(*args).compile()
        # On CPUs only process 0 finds it, so there one process compiles while the other does not.
        if jax.process_index() == 0:
            assert events["/jax/compilation_cache/cache_hits"] == (sys.argv[3] == "load"), events
        assert ("by one_shot" in program.as_text()) == ours
    y, z = (np.asarray(array.addressable_data(0)) for array in program(*args))
    np.testing.assert_allclose(y, 1, rtol=1e-6)
    np.testing.assert_array_equal(z, 16)


def main():
    events = collections.Counter()
    jax.config.update("jax_compilation_cache_dir", sys.argv[4])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.monitoring.register_event_listener(lambda event, **_: events.update([event]))
    scenarios.begin()
    for kind in (AxisType.Auto, AxisType.Explicit):
        check(kind, events)
        gc.collect()  # the arrays on that mesh
    scenarios.passed()


if __name__ == "__main__":
    main()
