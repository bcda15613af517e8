"""Properties over random shapes, dtypes, meshes and options."""

import dataclasses
import math
import re

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from jax.sharding import AbstractMesh

from tests.support import cases, lowering, oracle, ways
from tests.support.cases import DTYPES, EXCHANGES, QUANTS, SOURCES, Case
from tests.support.ways import AXIS

MLIR_NAMES = {
    "bfloat16": "bf16",
    "float16": "f16",
    "float32": "f32",
    "float8_e4m3fn": "f8E4M3FN",
    "float8_e8m0fnu": "f8E8M0FNU",
    "float4_e2m1fn": "f4E2M1FN",
}


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


OPERAND = st.sampled_from([None, "T", "f32"])
COLUMNS = st.integers(1, 8).map(lambda n: 32 * n) | st.integers(1, 300)
ANY_CASE = st.builds(
    Case,
    via=st.sampled_from(["auto", "deterministic", *EXCHANGES, "xla"]),
    world=st.integers(1, 8),
    dtype=st.sampled_from(list(DTYPES)),
    shape=st.tuples(st.integers(0, 140), COLUMNS)
    | st.builds(lambda rows, h: (*rows, h), st.lists(st.integers(0, 5), max_size=3), COLUMNS),
    source=st.sampled_from(["plain", *SOURCES]),
    residual=OPERAND,
    weight=OPERAND,
    bias=OPERAND,
    pre_weight=OPERAND,
    weight_offset=st.sampled_from([0.0, 1.0]),
    round_before_weight=st.booleans(),
    quant=st.sampled_from(list(QUANTS)),
    keep_norm=st.booleans(),
    shard_residual=st.booleans(),
)
VALID_CASE = ANY_CASE.filter(Case.is_valid)


def documented_types(case):
    """One rank's results, as the documentation gives them."""
    (*lead, columns), dtype = case.shape, DTYPES[case.dtype]
    rows, spec = math.prod(lead), QUANTS[case.quant]
    kept = (-(-rows // case.world), columns) if case.shard_residual else case.shape
    types = {"residual": (kept, oracle.F32 if case.residual == "f32" else dtype)}
    if spec is None or case.keep_norm:
        types["norm"] = case.shape, dtype
    kind = type(spec).__name__
    if spec is not None:
        types["quant"] = case.shape, oracle.E2M1 if kind == "NVFP4" else oracle.E4M3
    if kind == "DynamicFP8":
        types["scales"] = (*lead, -(-columns // (spec.block or columns))), oracle.F32
    if kind in ("MXFP8", "NVFP4"):
        block, scale_dtype = (32, oracle.E8M0) if kind == "MXFP8" else (16, oracle.E4M3)
        tiled = (-(-rows // 128) * 128 * -(-columns // block // 4) * 4,)
        shape = tiled if spec.layout == "swizzled" else (*lead, columns // block)
        types["scales"] = shape, scale_dtype
    return types


@seeded(20)
@given(case=VALID_CASE)
def test_results_match_the_oracle(pool, case):
    cases.check(case, pool.ranks)


@seeded(150)
@given(case=VALID_CASE, layout=st.sampled_from(["vmap", "alone", "outer", "inner"]))
def test_the_shape_rule_and_the_cuda_lowering_give_the_documented_types(case, layout):
    mesh = {
        "alone": AbstractMesh((case.world,), (AXIS,)),
        "outer": AbstractMesh((case.world, 2), (AXIS, "dp")),
        "inner": AbstractMesh((3, case.world), ("dp", AXIS)),
    }.get(layout)
    lowered, types = lowering.lower_for_cuda(case, mesh), documented_types(case)
    traced = {k: (a.shape[1:], a.dtype) for k, a in vars(lowered.out_info).items() if a is not None}
    assert traced == types

    calls = lowering.custom_calls(lowered.as_text())
    if not math.prod(case.shape):
        assert not calls
    elif case.via != "xla":
        (call,) = calls
        ranks = [] if mesh else [case.world]
        assert call.results == {
            name: "x".join(map(str, [*ranks, *shape, MLIR_NAMES[dtype.name]]))
            for name, (shape, dtype) in types.items()
        }


def trace(case, x, operands):
    if case.shard_residual and "residual" in operands:
        operands = operands | {"residual": oracle.split_rows(operands["residual"], case.world)[0]}
    return lambda change=lambda tree: tree: jax.eval_shape(
        ways.over_ranks(lambda x, rest: case.call(*change((x, rest))), None, case.world),
        (x,),
        (operands,),
    )


def assert_raised_by_us(caught, names):
    assert caught.traceback[-1].path.parents[1].name == "jax_custom_ar"
    assert re.match(rf"(\w+\.)?({'|'.join(names)}) (is|has) ", str(caught.value))


@seeded(100)
@given(case=ANY_CASE)
def test_options_that_do_not_go_together_raise_our_own_errors(case):
    assume(case.via != "fp8_wire_islands" and (case.source == "plain" or len(case.shape) == 2))
    assume(not case.is_valid())
    # A variant of multicast is the planner's choice, and no argument.
    assume(case.via != "multicast_one_shot" or not dataclasses.replace(case, via="auto").is_valid())
    with pytest.raises(ValueError) as caught:
        trace(case, *case.inputs())()
    assert_raised_by_us(caught, ["quant", "weight_offset", "strategy"])


DAMAGE = {
    "another dimension": lambda a: a[None, None].repeat(
        2, 0
    ),  # One element would count as a scalar.
    "another dtype": lambda a: a.astype(np.int8),
    "a complex dtype": lambda a: a.astype(np.complex64),
    "no array": lambda a: {"array": a},
}


@seeded(150)
@given(case=VALID_CASE, damage=st.sampled_from(list(DAMAGE)), data=st.data())
def test_any_damaged_operand_raises_our_own_error_that_names_it(case, damage, data):
    x, operands = case.inputs()
    paths = [path for path, _ in jax.tree.leaves_with_path((x, operands))]
    path = data.draw(st.sampled_from(paths))
    name = re.findall(r"\w+", jax.tree_util.keystr(path))[-1].replace("0", "x")
    assume((name, damage) != ("x", "another dimension"))

    def change(tree):
        return jax.tree.map_with_path(lambda p, a: DAMAGE[damage](a) if p == path else a, tree)

    with pytest.raises((TypeError, ValueError)) as caught:
        trace(case, x, operands)(change)
    assert_raised_by_us(caught, [name])
