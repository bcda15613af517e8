"""Models that split the hidden axis, whose calls need whole rows all the same."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_custom_ar as car
from jax_custom_ar._fuse._compiled import collectives
from tests.fuse.models import FEATURES, H, Model, Style
from tests.fuse.programs import both, compiled, gradient
from tests.support.unfused import BF16, F32, normal, rms_norm

pytestmark = pytest.mark.filterwarnings("ignore::jax_custom_ar.NothingFusedWarning")
on_both = pytest.mark.parametrize("axes", ["auto", "explicit"])

ROWS = 4


def block(axes, columns="tp", dtype=F32, stream=F32, weight=None, reader=lambda f: f):
    """A sum, a residual, a norm and the next matmul, and their arguments."""
    mesh = Style(axes).mesh()
    rows = NamedSharding(mesh, P(None, columns))
    summed = ("dp", "tp")

    def times(a, w, result):
        if axes == "explicit":
            return jnp.matmul(a, w, out_sharding=result)
        return lax.with_sharding_constraint(a @ w, result)

    def fn(a, down, r, g, up):
        z = r + times(a, down, rows)
        y = rms_norm(z, g)
        return z, reader(lambda y, up: times(y, up, NamedSharding(mesh, P(None, summed))))(y, up)

    arrays = (
        normal(0, ROWS, FEATURES, dtype=dtype),
        normal(1, FEATURES, H, dtype=dtype),
        normal(2, ROWS, H, dtype=stream),
        normal(3, H, dtype=stream),
        normal(4, H, FEATURES, dtype=stream),
    )
    specs = P(None, summed), P(summed), rows.spec, P(weight), P(None, summed)
    return fn, jax.device_put(arrays, tuple(NamedSharding(mesh, spec) for spec in specs))


@pytest.mark.parametrize("columns", ["tp", "dp", ("dp", "tp"), ("tp", "dp")], ids=str)
@on_both
def test_each_rank_adds_its_columns_of_a_split_residual(axes, columns):
    assert both(*block(axes, columns))[1] == {"ours": 1}


@on_both
def test_a_residual_that_is_wider_than_the_parts_is_gathered_and_keeps_its_digits(axes):
    fn, (a, *rest) = block(axes, dtype=BF16)
    assert both(fn, (a, *rest), 2**-6)[1] == {"ours": 1, "all-gather": 1}
    z, _ = compiled(car.fuse(fn), a, *rest)(a * 0, *rest)
    np.testing.assert_array_equal(z, rest[1])


@on_both
def test_a_residual_in_the_parts_is_never_quantised(axes):
    fn, (a, *rest) = block(axes, dtype=BF16, stream=BF16)
    z, _ = compiled(car.fuse(fn, strategy="fp8_wire"), a, *rest)(a * 0, *rest)
    np.testing.assert_array_equal(z, rest[1])


@on_both
def test_a_weights_gradient_reads_the_whole_norm_that_the_call_left(axes):
    fn, args = block(axes)

    def step(a, down, r, g, up):
        return jax.value_and_grad(lambda up: jnp.sin(fn(a, down, r, g, up)[1]).sum())(up)

    with jax.set_mesh(Style(axes).mesh()):
        before, after = both(step, args, 1e-4)
    assert before["all-gather"] and after == {"ours": 1, "all-reduce": 1}  # the loss


@on_both
def test_a_checkpoint_is_not_made_to_save_whole_columns(axes):
    with jax.set_mesh(Style(axes).mesh()):
        fn, args = block(axes, reader=jax.checkpoint)
        before, after = both(fn, args, 1e-4, gradient)
        assert after.total() <= before.total() and both(fn, args)[1] == {"ours": 1}
        saved = [
            jax.tree.leaves(jax.vjp(f, *args)[1]) for f in (jax.jit(fn), car.fuse(jax.jit(fn)))
        ]
    held = [sum(x.addressable_data(0).nbytes for x in own if len(x) > 1) for own in saved]
    assert held[1] <= held[0]


@on_both
def test_a_split_weight_is_gathered(axes):
    assert both(*block(axes, weight="tp"))[1] == {"ours": 1, "all-gather": 1}


@on_both
def test_a_recomputed_layer_takes_fewer_collectives_than_it_did(axes):
    model = Model(Style(axes, hidden=True, table=True, scan=True, policy="nothing", blocks=2))
    args, step = model.arguments(), jax.grad(model.loss)

    def in_backward_loop(fn):
        found = collectives(compiled(fn, *args, merged=False).as_text())
        return [c.kind for c in found if "transpose(" in c.name and "/while/body/" in c.name]

    with jax.set_mesh(model.mesh):
        both(step, args, 1e-4)
        before, after = in_backward_loop(step), in_backward_loop(car.fuse(step))
        report = car.fuse(step).report(*args)
    assert len(after) < len(before) and len(report.fused) == 4
    # What is left to XLA there is a number for each row, and the weights' gradients.
    left = [s for s in report.collectives if s.exchanged_by == "xla" and s.backward and s.count > 1]
    assert left and not any(s.axes == ("tp",) and s.operand.count(",") > 1 for s in left), report
