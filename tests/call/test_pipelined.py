"""The pipelined exchange, which a tuning table here gives even short messages."""

import jax.numpy as jnp
import numpy as np
import pytest

import jax_custom_ar as car
from jax_custom_ar._rules._preview import Card, kernel_sources
from tests.support import cases, oracle
from tests.support.cases import DTYPES, Case, each, on
from tests.support.lowering import lower_for_cuda
from tests.support.routes import ON_KERNELS
from tests.support.row_functions import rms
from tests.support.unfused import assert_close, normal
from tests.support.ways import AXIS

pytestmark = ON_KERNELS
OPERANDS = ("residual", "weight", "bias", "pre_weight", "norm_bias")
SWITCHED = "multicast_pipelined"
FORMS = (
    {},
    {"norm": False},
    {"shard_residual": True},
    *({"half": half, "norm": norm} for half in ("scatter", "gather") for norm in (False, True)),
)


def check(case, ranks):
    source = kernel_sources(lower_for_cuda(case, None).as_text(), Card(90, 132))[0]
    assert "pipeline.cuh" in source, "the host would run two_shot"
    cases.check(case, ranks)


@each(
    cases.pairwise(
        Case("pipelined", multiprocessors=1),
        world=(2, 3, 4),
        half=(None, "scatter", "gather"),
        dtype=tuple(DTYPES),
        shape=((12, 1440), (12, 12, 160)),
        dimension=(0, 1),
        quant=(None, "fp8", "row", "nvfp4_swizzled", "packed"),
        keep_norm=(False, True),
        residual=(None, "T", "f32"),
        pre_weight=(None, "f32"),
        subtract_mean=(False, True),
    ),
    everywhere=9,
    sanitized=4,
    emulated=2,
)
def test_options_pairwise(ranks, case):
    check(case, ranks)


@each(
    (
        # Four blocks share a multiprocessor, and each goes round its ring twice.
        Case(via, world, shape=(world * rows, 256), multiprocessors=1, **form)
        for via, world, rows in (("pipelined", 2, 171), ("pipelined", 4, 83), (SWITCHED, 3, 85))
        for form in FORMS
    ),
    everywhere=3,
    sanitized=2,
)
def test_rings_are_written_again(ranks, case):
    check(case, ranks)


@each(
    (
        on("pipelined", shape=(1, 4096), world=4, shard_residual=True),
        on("pipelined", shape=(7, 512), world=3, shard_residual=True, quant="mxfp8_8x4"),
        on("pipelined", shape=(7, 512), world=3),
        on("pipelined", shape=(5, 8200), norm=False, world=3),
        on("pipelined", shape=(8,), norm=False),
        on("pipelined", shape=(4, 8192), half="gather", quant="int8", keep_norm=True),
        on("pipelined", shape=(4, 5120), **dict.fromkeys(OPERANDS, "f32")),
        on("pipelined", shape=(2, 6, 512), half="gather", norm=False, dimension=1),
        on("pipelined", shape=(2, 6, 512), half="scatter", norm=False, dimension=2),
        on("pipelined", shape=(16, 64), world=8, half="gather"),
        on("pipelined", shape=(17, 64), world=16, shard_residual=True),
        on("pipelined", shape=(150, 256), world=72),
        *(on("pipelined", shape=(3000, 8192), world=w, **f) for w in (2, 8) for f in FORMS[:3]),
    ),
    everywhere=5,
    sanitized=6,
)
def test_extreme_worlds_and_shapes(ranks, case):
    check(case, ranks)


def test_a_workspace_with_no_room_for_a_ring_gets_two_shot(ranks):
    cases.check(on("pipelined", shape=(4, 8192), workspace_bytes=2 << 20), ranks)


@pytest.mark.needs(world=2)
@pytest.mark.parametrize("half", ["both", "scatter", "gather"])
def test_it_takes_a_function_of_rows(ranks, half):
    def function(y, r):
        return rms(y + r), (y * r).max(-1, keepdims=True)

    def call(x, r):
        how = {"tiled": True, "strategy": "two_shot"}
        if half == "scatter":
            return car.reduce_scatter(x, AXIS, then=lambda y: function(y, r), **how)
        if half == "gather":
            return car.all_gather(x, AXIS, first=lambda y: function(y, r), **how)
        return car.all_reduce(x, AXIS, then=lambda y: function(y, r), strategy="two_shot")

    group = on("pipelined", multiprocessors=1).connect(ranks)
    x, r = normal(0, 2, 60, 128), normal(1, 30 if half == "scatter" else 60, 128)
    arguments = group.put([x], [r])
    lowered = group.jit(call).lower(*arguments)
    assert 'exchange = "pipelined"' in lowered.as_text()
    with group.kernels_ran():
        got = group.fetch(lowered.compile()(*arguments))
    rows = x if half == "gather" else oracle.ordered_sum(x).reshape(-1, *r.shape)
    for ours, wanted in zip(got, function(jnp.asarray(rows), r), strict=True):
        if half == "scatter":
            assert_close(ours, np.asarray(wanted)[group.local_ranks])
        else:
            assert_close(group.agreed(ours), wanted.reshape(-1, wanted.shape[-1]))
