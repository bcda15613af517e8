"""One program in a new process: "compile" it, "store" it in a folder, or "load" it from there.

Storing fills JAX's compilation cache and writes an export. Loading must find both.
"""

import collections
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jax_custom_ar as car
from tests import scenarios
from tests.support import routes, ways
from tests.support.ways import AXIS

INPUTS = [routes.holding(shape=(4, 256))]


def program(x):
    """Sums twice, to 10 and to 40, and then adds the first sum: 50."""
    first = car.all_reduce(x, AXIS, strategy="one_shot")
    # That eps makes the norm a half, which the weight and the scale turn into codes of 6.
    options = {"eps": jax.numpy.float32(7500), "weight": np.full(x.shape[-1], 6, x.dtype)}
    options |= {"norm_dtype": np.float32, "quant": car.FP8(0.5)}
    out = car.all_reduce_rms_norm(first, AXIS, residual=first, strategy="two_shot", **options)
    return out.residual, out.quant


def check(group, results):
    residual, codes = group.fetch(results)
    routes.assert_all(residual, 50)
    routes.assert_all(codes, 6)


def main():
    action, events = sys.argv[3], collections.Counter()
    if action != "compile":
        folder = Path(sys.argv[4])
        jax.config.update("jax_compilation_cache_dir", str(folder / "cache"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.monitoring.register_event_listener(lambda event, **_: events.update([event]))
    way = scenarios.begin()
    group = ways.Ranks(way, 4, workspace_bytes=2 << 20)
    arguments = group.put(INPUTS)
    group.connection.close()

    if action == "load":
        exported = jax.export.deserialize(bytearray((folder / "export").read_bytes()))
        with pytest.raises(routes.CALL_FAILED, match=r"call jax_custom_ar\.connect"):
            check(group, exported.call(*arguments))
        with ways.Ranks(way, 4, workspace_bytes=2 << 20).connection:
            check(group, exported.call(*arguments))

    # Nothing is connected now, so lowering must connect even if compiling is skipped.
    events.clear()
    check(group, group.jit(program).lower(*arguments).compile()(*arguments))
    assert events["/jax/compilation_cache/cache_hits"] == (action == "load"), events
    if action == "store" and jax.process_index() == 0:
        export = jax.export.export(group.jit(program), disabled_checks=car.EXPORT_CHECKS)
        (folder / "export").write_bytes(export(*arguments).serialize())
    scenarios.passed()


if __name__ == "__main__":
    main()
