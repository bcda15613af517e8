"""Lowering for CUDA, which needs no GPU, and `explain`."""

import dataclasses
import logging
import re
import warnings

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, Mesh

import jax_custom_ar as car
from jax_custom_ar._rules import _lowering
from tests.support import lowering
from tests.support.cases import EXCHANGES, Case
from tests.support.oracle import BF16
from tests.support.ways import AXIS

ROWS, SCALES = "6x256xbf16", "6x16xf8E4M3FN"
FP8, FP4 = "6x256xf8E4M3FN", "6x256xf4E2M1FN"
COLLECTIVE = re.compile(r"stablehlo\.(all_|reduce_scatter|collective_)")
MESH = AbstractMesh((4,), (AXIS,))
PATTERNS = [
    ({"norm": False}, {"sum": ROWS}),
    ({}, {"norm": ROWS, "residual": ROWS}),
    ({"residual": None}, {"norm": ROWS, "residual": ROWS}),
    ({"residual": "f32", "bias": "T"}, {"norm": ROWS, "residual": "6x256xf32"}),
    ({"pre_weight": "f32"}, {"norm": ROWS, "residual": ROWS}),
    ({"source": "sum"}, {"norm": ROWS, "residual": ROWS}),
    ({"source": "gather", "norm": False}, {"sum": ROWS}),
    ({"quant": "fp8"}, {"residual": ROWS, "quant": FP8}),
    ({"quant": "fp8", "keep_norm": True}, {"norm": ROWS, "residual": ROWS, "quant": FP8}),
    ({"quant": "nvfp4"}, {"residual": ROWS, "quant": FP4, "scales": SCALES}),
    (
        {"quant": "nvfp4_swizzled", "keep_norm": True},
        {"norm": ROWS, "residual": ROWS, "quant": FP4, "scales": "2048xf8E4M3FN"},
    ),
    ({"quant": "row"}, {"residual": ROWS, "quant": FP8, "scales": "6x1xf32"}),
    ({"quant": "block37"}, {"residual": ROWS, "quant": FP8, "scales": "6x7xf32"}),
    ({"quant": "mxfp8"}, {"residual": ROWS, "quant": FP8, "scales": "6x8xf8E8M0FNU"}),
    ({"shard_residual": True, "quant": "fp8"}, {"residual": "2x256xbf16", "quant": FP8}),
]


@pytest.mark.parametrize("stacked", [False, True], ids=["mesh", "vmap"])
@pytest.mark.parametrize(("options", "types"), PATTERNS, ids=[str(o) for o, _ in PATTERNS])
def test_a_pattern_is_one_custom_call(options, types, stacked):
    case = Case(shape=(6, 256), **options)
    text = lowering.lower_for_cuda(case, None if stacked else MESH).as_text()
    (call,) = lowering.custom_calls(text)
    assert call.results == {name: "4x" * stacked + kind for name, kind in types.items()}
    assert not COLLECTIVE.search(text)
    assert not re.search(r"stablehlo\.(add|multiply|convert|reduce)\b", text)
    # Under vmap, ranks that share one residual cannot all write over it.
    in_place = case.norm and case.residual and (not stacked or case.shard_residual)
    assert call.aliases == ({"residual": "residual"} if in_place else {})


@pytest.mark.parametrize("via", EXCHANGES)
def test_each_exchange_is_one_custom_call(via):
    text = lowering.lower_for_cuda(Case(via), MESH).as_text()
    (call,) = lowering.custom_calls(text)
    assert call.attributes["exchange"] == via
    assert not COLLECTIVE.search(text)


def test_xla_is_psum_and_then_the_epilogue():
    text = lowering.lower_for_cuda(Case("xla", quant="fp8"), MESH).as_text()
    (call,) = lowering.custom_calls(text)
    assert (call.attributes["exchange"], list(call.results)) == ("none", ["residual", "quant"])
    assert text.count("stablehlo.all_reduce") == 1


def test_rms_norm_writes_no_residual_that_equals_x():
    text = lowering.lower_for_cuda(Case("local", 1, residual=None), None).as_text()
    assert [list(call.results) for call in lowering.custom_calls(text)] == [["norm"]]


def test_other_platforms_get_no_custom_call():
    for platform in ("cpu", "tpu"):
        assert not lowering.custom_calls(lowering.lower_for_cuda(Case(), MESH, platform).as_text())


def test_the_program_holds_no_device_id_or_pointer():
    devices = np.array(jax.devices())
    chosen = (devices[:4], devices[4:8], devices[[9, 2, 7, 0]])
    texts = {lowering.lower_for_cuda(Case(), Mesh(d, (AXIS,))).as_text() for d in chosen}
    assert len(texts) == 1
    (call,) = lowering.custom_calls(*texts)
    numbers = re.findall(r"(\d+) : u?i64", call.text)
    assert numbers and max(map(int, numbers)) == 3 * 256
    assert call.operands[-1] == "partition" and "stablehlo.partition_id" in texts.pop()


def test_the_axes_of_one_mesh_are_different_groups():
    meshes = (AbstractMesh((2, 2), names) for names in ((AXIS, "dp"), ("dp", AXIS)))
    texts = (lowering.lower_for_cuda(Case(world=2), mesh).as_text() for mesh in meshes)
    assert len({lowering.custom_calls(text)[0].attributes["group"] for text in texts}) == 2


@pytest.mark.parametrize(
    ("via", "topology", "collective", "reason"),
    [
        ("one_shot", car.Topology(4, "none", "a made-up cause"), "all_gather", "a made-up cause"),
        ("fp8_wire", car.Topology(4, "none", "a made-up cause"), "all_reduce", "a made-up cause"),
        ("two_shot", car.Topology(73, "nvswitch"), "all_gather", "up to 72 ranks"),
    ],
)
def test_a_fallback_warns_once_and_stays_exact(monkeypatch, via, topology, collective, reason):
    monkeypatch.setattr(_lowering, "_warned", set())
    case, mesh = Case(via, topology.world), AbstractMesh((topology.world,), (AXIS,))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(2):
            text = lowering.lower_for_cuda(case, mesh, topology=topology).as_text()
    (warning,) = (w for w in seen if w.category is car.FallbackWarning)
    assert reason in str(warning.message)
    assert re.findall(r"stablehlo\.(all_\w+)", text) == [collective]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("via", EXCHANGES)
def test_no_strategy_warns_off_gpus(monkeypatch, via):
    monkeypatch.setattr(_lowering, "_warned", set())
    topology = car.Topology(4, "none")
    assert "all_gather" in lowering.lower_for_cuda(Case(via), MESH, "cpu", topology).as_text()


def test_the_plan_is_logged(caplog):
    with caplog.at_level(logging.DEBUG, "jax_custom_ar"):
        lowering.lower_for_cuda(Case("two_shot"), MESH)
    assert "two_shot (exact)" in caplog.text


def test_explain_counts_the_bytes_on_the_links():
    x = np.ones((64, 8192), BF16)

    def sent(**options):
        with car.declare_topology(car.Topology(4, "nvswitch")):
            return car.explain(x, MESH, AXIS, **options).wire_bytes / x.nbytes

    assert sent(strategy="one_shot") == 3
    assert sent(strategy="two_shot") == 1.5
    assert sent(strategy="fp8_wire") <= 0.53 * 1.5
    assert sent(strategy="two_shot", shard_residual=True, quant=car.FP8(1)) == 0.75 + 0.75 / 2
    assert sent(strategy="two_shot", shard_residual=True, quant=car.NVFP4(1)) == 0.75 * (1 + 9 / 32)


def test_explain_takes_expert_sources():
    x, _ = Case("one_shot", source="gather").inputs()
    source = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), x)
    assert car.explain(source, MESH, AXIS, strategy="one_shot").wire_bytes == 3 * (3 * 256 * 2)


def test_explain_says_when_calls_run_as_plain_jax(monkeypatch):
    x, mesh = np.ones((2, 64), BF16), Mesh(np.array(jax.devices()[:4]), (AXIS,))
    plan = car.explain(x, mesh, AXIS, strategy="one_shot")
    assert plan.exact and "plain JAX" in plan.reason
    monkeypatch.setenv("JAX_CUSTOM_AR_DISABLE", "1")
    plan = car.explain(x, mesh, AXIS, strategy="one_shot")
    assert plan.strategy == "xla" and "JAX_CUSTOM_AR_DISABLE" in plan.reason


def test_a_row_wider_than_the_workspace_is_summed_flat():
    case = dataclasses.replace(Case("two_shot"), shape=(1, 1 << 21))
    flat, epilogue = lowering.custom_calls(lowering.lower_for_cuda(case, MESH).as_text())
    assert (list(flat.results), flat.attributes["exchange"]) == (["sum"], "two_shot")
    assert epilogue.attributes["exchange"] == "none"
