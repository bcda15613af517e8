"""`Plan.wire_bytes` is what the kernels store into their peers, as the emulator counts it.

Pulling and multicast are left out: one reads its peers, and the other has no switch here.
"""

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh

import jax_custom_ar as car
from tests import emulator
from tests.support import routes
from tests.support.oracle import BF16
from tests.support.routes import Route
from tests.support.ways import AXIS

pytestmark = pytest.mark.needs(kernels="emulated", ranks="vmap")

TWO_SHOT, SHARDED = Route("two_shot"), Route("two_shot", sharded=True)
FP8, NVFP4 = car.FP8(0.5), car.NVFP4(0.5)


def busiest(ranks, route, shape, world=4, **options):
    """The most bytes that a rank sends, once the plan has been seen to predict them."""
    group = routes.connect(ranks, world)
    arguments = group.put([np.ones((world, *shape), BF16)])

    def fn(x):
        if options:
            return route.fused(x, **options)
        return car.all_reduce(x, AXIS, strategy=route.strategy)

    program = routes.compile_for(group, [route], fn, arguments)
    before = [emulator.sent_bytes(rank) for rank in range(world)]
    jax.block_until_ready(program(*arguments))
    sent = max(emulator.sent_bytes(rank) - before[rank] for rank in range(world))

    options |= {"shard_residual": True} if route.sharded else {}
    with car.declare_topology(routes.topology_for(world, [route])):
        x, mesh = jax.ShapeDtypeStruct(shape, BF16), AbstractMesh((world,), (AXIS,))
        planned = car.explain(x, mesh, AXIS, strategy=route.strategy, **options).wire_bytes
    # Where rows do not divide evenly, two-shot's lean kernels share them out by warps.
    evened = route == TWO_SHOT and shape[0] % world
    assert (
        2 * (world - 1) * np.prod(shape) * 2 // world <= sent <= planned
        if evened
        else sent == planned
    )
    return sent


@pytest.mark.parametrize("shape", [(1, 1024), (7, 2880)], ids=str)
@pytest.mark.parametrize(
    "route",
    [r for r in routes.ROUTES if r.strategy not in ("multicast", "one_shot_pull")],
    ids=str,
)
def test_the_plan_predicts_the_bytes(ranks, route, shape):
    assert busiest(ranks, route, shape, quant=None) > 0


@pytest.mark.parametrize(
    "quant", [FP8, car.DynamicFP8(128), car.MXFP8("swizzled"), NVFP4], ids=lambda q: q.format.kind
)
def test_a_sharded_residual_gathers_only_what_was_asked_for(ranks, quant):
    codes_only = busiest(ranks, SHARDED, (5, 1088), 3, quant=quant)
    assert busiest(ranks, SHARDED, (5, 1088), 3, quant=quant, keep_norm=True) > codes_only


@pytest.mark.parametrize("world", [2, 4, 8])
def test_fusing_adds_no_bytes_and_quantising_saves_them(ranks, world):
    shape = (8, 4096)
    plain = busiest(ranks, TWO_SHOT, shape, world)
    assert plain == 2 * (world - 1) * 8 * 4096 * 2 // world
    assert busiest(ranks, TWO_SHOT, shape, world, quant=FP8, keep_norm=True) == plain
    assert busiest(ranks, SHARDED, shape, world, quant=FP8) <= 0.75 * plain
    assert busiest(ranks, SHARDED, shape, world, quant=NVFP4) <= 0.65 * plain
    assert busiest(ranks, Route("fp8_wire"), shape, world) <= 0.53 * plain


@pytest.mark.parametrize("shape", [(2, 4096), (40, 2048)], ids=str)
@pytest.mark.parametrize(
    ("route", "share"),
    # An FP8 packet has one word of scales for each 32 of codes.
    [(Route("one_shot"), 0), (TWO_SHOT, 0), (Route("fp8_wire"), 1 / 33)],
    ids=str,
)
def test_a_warp_sends_whole_lines(ranks, route, share, shape):
    before = emulator.sent_bytes(0, stray=True)
    sent = busiest(ranks, route, shape, quant=None)
    assert emulator.sent_bytes(0, stray=True) - before <= share * sent
