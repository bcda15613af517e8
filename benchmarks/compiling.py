"""Times compiling the kernels of a Llama that serves every batch size. It needs no GPU."""

import os
import tempfile
import time

import jax
import jax.numpy as jnp

import jax_custom_ar as car
from jax_custom_ar._base import _native
from jax_custom_ar._base._compiler import Compiler
from jax_custom_ar._rules._preview import Card, kernel_sources

_CARD, _WORLD, _COLUMNS = Card(90, 132), 8, 8192


def _layer(x: jax.Array, weight: jax.Array) -> tuple[car.NormOutput, ...]:
    first = car.rms_norm(x, weight=weight)
    options = {"residual": x, "weight": weight, "strategy": "deterministic"}
    each = (car.all_reduce_rms_norm(x, "tp", quant=q, **options) for q in (None, car.FP8(0.02)))  # type: ignore[arg-type]
    return first, *each


def _sources() -> list[str]:
    mesh = jax.sharding.AbstractMesh((_WORLD,), ("tp",))
    step = jax.jit(jax.shard_map(_layer, mesh=mesh, in_specs=jax.P(), out_specs=jax.P()))
    whole, found = jax.NamedSharding(mesh, jax.P()), []
    for rows in (2**power for power in range(15)):
        shapes = (rows, _COLUMNS), (_COLUMNS,)
        traced = step.trace(
            *(jax.ShapeDtypeStruct(s, jnp.bfloat16, sharding=whole) for s in shapes)
        )
        with car.declare_topology(car.Topology(_WORLD, "nvswitch")):
            found += kernel_sources(traced.lower(lowering_platforms=("cuda",)).as_text(), _CARD)
    return [*dict.fromkeys(found)]


def _seconds(sources: list[str]) -> float:
    compiler, start = Compiler(_native.module.headers()), time.perf_counter()
    for source in sources:
        compiler.start(source, _CARD.architecture)
    for source in sources:
        compiler.finish(source, _CARD.architecture)
    return time.perf_counter() - start


def main() -> None:
    sources, start = _sources(), time.perf_counter()
    print(f"{_native.compiler}, on {len(os.sched_getaffinity(0))} cores")
    print(f"loading the compiler: {time.perf_counter() - start:.2f} s")
    os.environ["JAX_CUSTOM_AR_CACHE"] = "off"
    each = [_seconds([source]) for source in sources]
    print(f"one kernel: {sum(each) / len(each):.2f} s, at worst {max(each):.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["JAX_CUSTOM_AR_CACHE"] = folder
        print(f"all {len(sources)}: {_seconds(sources):.2f} s")
        print(f"from the cache: {_seconds(sources):.3f} s")


if __name__ == "__main__":
    main()
