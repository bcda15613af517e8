"""`explain`, the log, the warnings and the lowered program tell one story, for random calls."""

import dataclasses
import logging
import random
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_custom_ar as car
from jax_custom_ar._planner._exchanges import STRATEGIES, has_no_owners
from jax_custom_ar._rules import _lowering
from tests.support import lowering
from tests.support.placeholders import with_placeholders_filled

SEEDS = range(120)


@dataclasses.dataclass
class Drawn:
    mesh: Mesh | AbstractMesh
    topology: car.Topology | None  # None is CPU devices
    manual: set
    x: jax.ShapeDtypeStruct
    options: dict
    environment: dict


def draw(seed):
    pick = random.Random(seed).choice
    world = pick([1, 2, 4, 4, 8, 17])
    halves = (tuple(range(0, world, 2)), tuple(range(1, world, 2))) if world in (4, 8) else ()
    topology = pick(
        [
            *[car.Topology(world, "nvswitch")] * 3,
            car.Topology(world, "nvswitch", multicast=True),
            car.Topology(world, "pcie", islands=halves),
            car.Topology(world, "none"),
            *[None] * (world <= 8),
        ]
    )
    mesh = AbstractMesh((2, world), ("dp", "tp"))
    if topology is None:
        mesh = Mesh(np.reshape(jax.devices()[: 2 * world], (2, world)), ("dp", "tp"))
    shape = pick([(0, 64), (1, 64), (3, 4096), (64, 4096), (1 << 16, 4096), *[(2, 1 << 22)] * 2])
    options = {"strategy": pick(STRATEGIES)}
    if pick([False, True, True]):
        sharded = pick([False, True]) and not has_no_owners(options["strategy"])
        options |= {"shard_residual": sharded, "quant": pick([None, car.MXFP8()])}
    environment = pick([*[{}] * 6, {"DISABLE": "1"}, {"STRATEGY": pick(STRATEGIES)}])
    manual = pick([*[{"dp", "tp"}] * 4, {"tp"}])
    x = jax.ShapeDtypeStruct(shape, pick([jnp.bfloat16, jnp.float32]))
    return Drawn(mesh, topology, manual, x, options, environment)


def lower_and_explain(case):
    plans = []

    def body(x):
        plans.append(car.explain(x[0], case.mesh, "tp", **case.options))
        if "quant" not in case.options:
            return car.all_reduce(x[0], "tp", **case.options)
        out = car.all_reduce_rms_norm(x[0], "tp", **case.options)
        return out.norm, out.quant

    mapped = jax.shard_map(
        body, mesh=case.mesh, in_specs=P("tp"), out_specs=P(), axis_names=case.manual
    )
    shape, sharding = (case.mesh.shape["tp"], *case.x.shape), NamedSharding(case.mesh, P("tp"))
    x = jax.ShapeDtypeStruct(shape, case.x.dtype, sharding=sharding)
    if case.topology is None:
        return jax.jit(mapped).lower(x).as_text(), plans[0]
    with car.declare_topology(case.topology):
        lowered = jax.jit(mapped).trace(x).lower(lowering_platforms=("cuda",))
    return with_placeholders_filled(lowered), plans[0]


@pytest.mark.parametrize("seed", SEEDS)
def test_explain_gives_the_plan_that_is_lowered(seed, monkeypatch, caplog):
    case = draw(seed)
    monkeypatch.setattr(_lowering, "_warned", set())
    for name, value in case.environment.items():
        monkeypatch.setenv(f"JAX_CUSTOM_AR_{name}", value)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", car.FallbackWarning)
        with caplog.at_level(logging.DEBUG, "jax_custom_ar"):
            text, plan = lower_and_explain(case)

    kernels = [(c.attributes["exchange"], "sum" in c.results) for c in lowering.custom_calls(text)]
    has_norm = "quant" in case.options
    epilogue = [("none", False)] * has_norm
    assert kernels == {
        "kernel": [(plan.exchange, not has_norm)],
        "flat_kernel": [(plan.exchange, True), *epilogue],
        "collective": epilogue,
    }.get(plan.route, []), plan
    by_xla = plan.route in ("collective", "plain_jax")
    assert bool(re.search("stablehlo.(all_reduce|reduce_scatter)", text)) == (
        by_xla and plan.exchange == "psum"
    ), plan
    if not case.options.get("shard_residual"):
        assert bool(re.search("all_gather", text)) == (by_xla and plan.exchange != "psum"), plan
    assert {str(w.message) for w in seen if w.category is car.FallbackWarning} == (
        {plan.warning} - {""}
    )
    assert (str(plan) in caplog.text) == (case.topology is not None)


@pytest.mark.filterwarnings("ignore::jax_custom_ar.FallbackWarning")
def test_the_draws_reach_every_route():
    routes = {lower_and_explain(draw(seed))[1].route for seed in SEEDS[:40]}
    assert routes == {"kernel", "flat_kernel", "collective", "plain_jax", "empty"}
