"""Times compiling the kernels of a Llama that serves every batch size. It needs no GPU."""

import functools
import os
import tempfile
from unittest import mock

import jax
import jax.numpy as jnp

import jax_custom_ar as car
from benchmarks.calls import Contenders
from benchmarks.harness.benchmark import Benchmark
from benchmarks.harness.contenders import Action
from benchmarks.harness.placing import Host, Site
from jax_custom_ar._base import _native
from jax_custom_ar._base._compiler import Compiler
from jax_custom_ar._measure.timing import Case
from jax_custom_ar._rules._preview import Card, kernel_sources

_CARD = Card(90, 132)


def _layer(x: jax.Array, weight: jax.Array) -> tuple[car.NormOutput, ...]:
    first = car.rms_norm(x, weight=weight)
    options = {"residual": x, "weight": weight, "strategy": "deterministic"}
    each = (car.all_reduce_rms_norm(x, "tp", quant=q, **options) for q in (None, car.FP8(0.02)))  # type: ignore[arg-type]
    return first, *each


def _sources(case: Case) -> list[str]:
    mesh = jax.sharding.AbstractMesh((case.world,), ("tp",))
    step = jax.jit(jax.shard_map(_layer, mesh=mesh, in_specs=jax.P(), out_specs=jax.P()))
    whole, found = jax.NamedSharding(mesh, jax.P()), []
    for rows in (2**power for power in range(case.rows.bit_length())):
        shapes = (rows, case.columns), (case.columns,)
        traced = step.trace(
            *(jax.ShapeDtypeStruct(s, jnp.bfloat16, sharding=whole) for s in shapes)
        )
        with car.declare_topology(car.Topology(case.world, "nvswitch")):
            found += kernel_sources(traced.lower(lowering_platforms=("cuda",)).as_text(), _CARD)
    return [*dict.fromkeys(found)]


def _compile(sources: list[str], cache: str) -> None:
    with mock.patch.dict(os.environ, JAX_CUSTOM_AR_CACHE=cache):
        compiler = Compiler(_native.module.headers())
        for source in sources:
            compiler.start(source, _CARD.architecture)
        for source in sources:
            compiler.finish(source, _CARD.architecture)


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


def _contenders(case: Case, site: Site) -> Contenders:
    sources = _sources(case)
    return {
        "its last kernel": Action(functools.partial(_compile, sources[-1:], "off")),
        f"all {len(sources)}": Action(functools.partial(_compile, sources, "off")),
        "all, from the cache": Action(functools.partial(_compile, sources, _folder().name)),
    }


BENCHMARKS = {
    "compiling": Benchmark(
        "Compiling the kernels of a Llama for every number of rows, with and without FP8.",
        Host(),
        [Case("Llama", 8, 16384, 8192)],
        _contenders,
        goal=6,
        figure="us",
    )
}
