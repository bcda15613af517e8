"""Writes the exports of today's attribute version: python -m tests.data.make_stored_exports

Run it on the oldest supported JAX, once for each version. Earlier files stay, and must still run.
"""

from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_custom_ar as car
from jax_custom_ar._base import _native
from tests.scenarios.stored_programs import INPUTS, program
from tests.support import ways

LAYER_INPUT = np.ones((4, 8, 64), np.float32)
BACKWARD_INPUTS = np.full((6, 1024), 2, np.float32), np.ones(1024, np.float32)


def exported(ranks):
    """The program of four `vmap` ranks, or of four devices."""
    mesh = None if ranks == "vmap" else Mesh(np.array(jax.devices()[:4]), (ways.AXIS,))
    sharding = mesh and NamedSharding(mesh, P(ways.AXIS))
    x = jax.ShapeDtypeStruct(INPUTS[0].shape, INPUTS[0].dtype, sharding=sharding)
    jitted = jax.jit(ways.over_ranks(program, mesh, 4))
    export = jax.export.export(jitted, platforms=["cuda"], disabled_checks=car.EXPORT_CHECKS)
    return export((x,), ())


def gradients(x, weight):
    """For x = 2, whose norm is 1, these are 0 and the number of rows."""
    return jax.grad(lambda *a: car.rms_norm(a[0], weight=a[1], eps=0.0).norm.sum(), (0, 1))(
        x, weight
    )


def exported_backward():
    export = jax.export.export(
        jax.jit(gradients), platforms=["cuda"], disabled_checks=car.EXPORT_CHECKS
    )
    return export(*BACKWARD_INPUTS)


def layers(x):
    """On four `vmap` ranks of ones, these hold only 4, 4, 8, 1 and 127."""
    scattered = car.reduce_scatter(x, ways.AXIS, tiled=True, strategy="two_shot")
    small = car.all_reduce([x, 2 * x[0]], ways.AXIS)
    options = {
        "subtract_mean": True,
        "norm_bias": x[0],
        "quant": car.DynamicInt8(32, "column_major"),
    }
    codes = car.rms_norm_all_gather(x, ways.AXIS, **options).quant
    return scattered, *small, car.sharded_rms_norm(x, ways.AXIS, eps=0.0), codes


def rows(x):
    """On four `vmap` ranks of ones, these hold only 260, 8 and 3."""
    total = car.all_reduce(x, ways.AXIS, then=lambda y: y.sum(-1, keepdims=True) + 4 * x)
    share = car.reduce_scatter(x, ways.AXIS, tiled=True, then=lambda y: (2 * y).astype("int8"))
    return total, share, car.all_gather(x, ways.AXIS, tiled=True, first=lambda y: y + 2)


def exported_layers(function=layers):
    jitted = jax.jit(jax.vmap(function, axis_name=ways.AXIS))
    export = jax.export.export(jitted, platforms=["cuda"], disabled_checks=car.EXPORT_CHECKS)
    return export(LAYER_INPUT)


def path(ranks, version=_native.ATTRIBUTE_VERSION):
    return Path(__file__).with_name(f"export_v{version}_{ranks}.bin")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    for ranks in ("vmap", "mesh"):
        path(ranks).write_bytes(exported(ranks).serialize())
    path("backward").write_bytes(exported_backward().serialize())
    path("layers").write_bytes(exported_layers().serialize())
    path("rows").write_bytes(exported_layers(rows).serialize())
