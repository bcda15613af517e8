"""What only `fuse` writes: sums over the rows, and an epilogue between the two halves."""

import jax.numpy as jnp
import numpy as np
import pytest

from jax_custom_ar._call._call import Call
from jax_custom_ar._rules._dispatch import dispatch
from tests.support import cases, oracle
from tests.support.cases import Case
from tests.support.oracle import BF16, F32
from tests.support.row_functions import HALVES, collective, with_totals
from tests.support.unfused import assert_close, rms_norm


def shares(whole, world):
    return np.stack(np.split(whole, world, 1))


def each(*pairs, marks=()):
    own = (case.param(*marks) for case, _ in pairs)
    params = (
        pytest.param(case, form, id=f"{p.id}-{form}", marks=p.marks)
        for p, (case, form) in zip(own, pairs, strict=True)
    )
    return pytest.mark.parametrize(("case", "form"), [*params])


FEW = {"multiprocessors": 1}
SMALL = (
    (Case("one_shot", 2, shape=(2, 6, 256)), "whole"),
    (Case("two_shot", 4, "f32", (2, 12, 160), **FEW), "rejoins"),
    (Case("pipelined", 3, shape=(2, 45, 256), **FEW), "whole"),
    (Case("pipelined", 2, shape=(3, 50, 256), **FEW), "rejoins"),
)
OTHERS = (
    (Case("auto", 1, shape=(2, 30, 64)), "whole"),
    (Case("two_shot", 2, shape=(2, 4, 8192)), "scatter"),
    # Its rows take several launches.
    (Case("two_shot", 2, shape=(1, 50, 8192), workspace_bytes=2 << 20), "whole"),
    (Case("one_shot_pull", 3, "f16", (1, 9, 1024)), "whole"),
    (Case("pipelined", 2, shape=(1, 8, 8192), **FEW), "scatter"),
    (Case("multicast_pipelined", 4, shape=(1, 60, 256), **FEW), "whole"),
    *(
        (Case(via, world, shape=(2, 1000, columns)), form)
        for via in ("two_shot", "pipelined")
        for world, columns in ((2, 8192), (8, 4096))
        for form in HALVES
    ),
)


def check(ranks, case, form):
    group, rng, world = case.connect(ranks), np.random.default_rng(0), case.world

    def run(x, r):
        own = ([x], [r]) if form == "whole" else ([x, shares(r, world)], [])
        arguments = group.put(*own)
        lowered = group.jit(lambda x, r: with_totals(case, form, x, r)).lower(*arguments)
        assert group.way.kernels == "plain" or world == 1 or f'"{case.via}"' in lowered.as_text()
        with group.kernels_ran():
            return group.fetch(lowered.compile()(*arguments))

    # Sums of these are exact in any order.
    dtype = cases.DTYPES[case.dtype]
    x, r = (
        rng.integers(-3, 4, s, np.int8).astype(dtype) for s in ((world, *case.shape), case.shape)
    )
    z = x.astype(F32).sum(0) + r.astype(F32)
    own = (np.stack([z] * world) if form == "whole" else shares(z, world))[group.local_ranks]
    first, rows, second = run(x, r)
    np.testing.assert_array_equal(first, own.sum((1, 2)))
    np.testing.assert_array_equal(second, (own * own).sum((1, 2)))
    wanted = own if form == "scatter" else np.stack([z] * len(own))
    np.testing.assert_array_equal(rows.astype(F32), wanted - wanted.max(-1, keepdims=True))
    if form == "whole":
        r = rng.standard_normal(case.shape, F32).astype(dtype)
        once, again = (group.agreed(run(x, r)) for _ in range(2))
        assert all(a.tobytes() == b.tobytes() for a, b in zip(once, again, strict=True))


@pytest.mark.sanitize
@each(*SMALL)
def test_totals_are_right_and_have_the_same_bits_on_every_rank_and_run(ranks, case, form):
    check(ranks, case, form)


@pytest.mark.exhaustive
@each(*OTHERS)
def test_totals_by_other_exchanges_and_shapes(ranks, case, form):
    check(ranks, case, form)


@pytest.mark.sanitize
@each(*((Case(via, 2, shape=(3, 8, 256), **FEW), "rejoins") for via in ("two_shot", "pipelined")))
def test_a_named_call_keeps_its_share_of_any_dimension_and_gathers_the_norm(ranks, case, form):
    def call(x, r):
        out = dispatch(*Call.read(x, collective(case, form), {"residual": r}))
        return out["residual"], out["norm"]

    group, rng = case.connect(ranks), np.random.default_rng(0)
    x, r = (rng.standard_normal(s, F32).astype(BF16) for s in ((2, *case.shape), case.shape))
    with group.kernels_ran():
        kept, norm = group.run(call, [x, shares(r, 2)])
    z = jnp.asarray(oracle.ordered_sum(x).astype(BF16)) + r
    assert_close(kept, shares(np.asarray(z), 2)[group.local_ranks], 2**-7)
    assert_close(group.agreed(norm), rms_norm(z), 2**-6)
