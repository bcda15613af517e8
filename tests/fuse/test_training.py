"""A training step as people write it: a scan of checkpointed layers, with FSDP beside the sums."""

import collections
import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_custom_ar as car
from jax_custom_ar._fuse._compiled import collectives
from tests.fuse.models import Style
from tests.fuse.programs import QUICKLY, compiled, matmuls
from tests.support.unfused import BF16, F32, assert_close, cuda_text, normal, rms_norm

B, T, H, F, LAYERS = 4, 12, 128, 32, 3
STREAMS = {"whole": P("dp"), "sequence": P("dp", "tp"), "columns": P("dp", None, "tp")}
_SHIPPED = jax.checkpoint_policies
POLICIES = {
    "nothing": _SHIPPED.nothing_saveable,
    "everything": _SHIPPED.everything_saveable,
    "dots": _SHIPPED.dots_saveable,
    "dots_without_batch": _SHIPPED.dots_with_no_batch_dims_saveable,
    "names": _SHIPPED.save_only_these_names("norm", "out"),
    "other_names": _SHIPPED.save_anything_except_these_names("norm"),
    "any_names": _SHIPPED.save_any_names_but_these("out"),
    "offloaded_dots": _SHIPPED.offload_dot_with_no_batch_dims("device", "pinned_host"),
    "offloaded_names": _SHIPPED.save_and_offload_only_these_names(
        names_which_can_be_saved=["norm"],
        names_which_can_be_offloaded=["out"],
        offload_src="device",
        offload_dst="pinned_host",
    ),
}


@dataclasses.dataclass(frozen=True)
class Model:
    """Layers of two blocks. The first has one matmul before its activation, and the second two."""

    axes: str = "auto"
    stream: str = "sequence"
    policy: str = "nothing"
    dropout: bool = False
    dtype: object = F32
    shape: tuple[int, int] = (2, 2)
    devices: tuple = ()

    @property
    def mesh(self):
        return Style(self.axes, self.shape).mesh([*self.devices])

    def _times(self, x, w, spec):
        to = NamedSharding(self.mesh, spec)
        if self.axes == "explicit":
            return jnp.matmul(x, w.astype(x.dtype), out_sharding=to)
        return lax.with_sharding_constraint(x @ w.astype(x.dtype), to)

    def _layer(self, x, layer):
        (gains, ups, downs), key = layer
        for block in range(2):
            y = checkpoint_name(rms_norm(x, gains[block].astype(x.dtype)), "norm")
            inner = [self._times(y, w, P("dp", None, "tp")) for w in ups[block : 2 * block + 1]]
            out = self._times(jnp.tanh(inner[0]) * inner[-1], downs[block], STREAMS[self.stream])
            out = checkpoint_name(out, "out")
            if self.dropout:
                keep = jax.random.bernoulli(jax.random.fold_in(key, block), 0.75, out.shape)
                out = jnp.where(keep, out / 0.75, 0)
            x += out
        return x, None

    def loss(self, weights, x):
        keys = jax.random.split(jax.random.key(0), LAYERS)
        layer = jax.checkpoint(self._layer, policy=POLICIES[self.policy])
        x, _ = lax.scan(layer, x.astype(self.dtype), (weights, keys))
        return jnp.sin(x.astype(F32)).sum()

    def arguments(self):
        def put(array, spec):
            return jax.make_array_from_callback(
                array.shape, NamedSharding(self.mesh, spec), array.__getitem__
            )

        gains = [put(1 + normal(i, LAYERS, H) / 4, P()) for i in range(2)]
        ups = [put(normal(2 + i, LAYERS, H, F) / 12, P(None, "dp", "tp")) for i in range(3)]
        downs = [put(normal(5 + i, LAYERS, F, H) / 12, P(None, "tp", "dp")) for i in range(2)]
        return (gains, ups, downs), put(normal(7, B, T, H), STREAMS[self.stream])


def steps(model, outside=False):
    plain = jax.value_and_grad(model.loss)
    return plain, jax.value_and_grad(car.fuse(model.loss)) if outside else car.fuse(plain)


def memory(program):
    found = program.memory_analysis()
    return found.argument_size_in_bytes + found.output_size_in_bytes + found.temp_size_in_bytes


def check(model, outside=False, tolerance=1e-4):
    """The compiled steps, once they are seen to differ only in who exchanges the activations."""
    with jax.set_mesh(model.mesh):
        args = model.arguments()
        before, after = (compiled(step, *args, merged=False) for step in steps(model, outside))
        assert_close(after(*args), before(*args), tolerance)
    assert matmuls(after) == matmuls(before)
    found = [collectives(program.as_text()) for program in (before, after)]
    looped = [[c for c in own if c.runs.times == LAYERS] for own in found]
    of_rows = [c for c in looped[1] if c.size >= B * T * H // 4 and c.size % T == 0]
    # With the norm saved, a recomputed sum needs no other, and XLA can merge it with one.
    left = [c for c in of_rows if c.kind != "ours"]
    assert of_rows and len(left) == (model.policy == "any_names")
    weights = (
        collections.Counter((c.operation, c.size) for c in own if c.size > H and c.size % T)
        for own in looped
    )
    assert next(weights) >= next(weights)
    return before, after


@pytest.mark.parametrize("outside", [False, True], ids=["grad_inside", "grad_outside"])
@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize("axes", ["auto", "explicit"])
def test_every_exchange_of_a_layers_activations_is_ours(axes, stream, outside):
    check(Model(axes, stream), outside)


@pytest.mark.parametrize(("index", "policy"), [*enumerate(POLICIES)][1:])
def test_a_policy_saves_what_it_saved(index, policy):
    model = Model(policy=policy, stream=("sequence", "whole")[index % 2])
    check(model, outside=index % 3 == 0)

    def saved(fn):
        around = jax.checkpoint(fn, policy=POLICIES[policy])
        held = jax.eval_shape(lambda *args: jax.vjp(around, *args)[1], *model.arguments())
        return sorted(leaf.shape for leaf in jax.tree.leaves(held) if leaf.size > H)

    with jax.set_mesh(model.mesh):
        assert saved(car.fuse(model.loss)) == saved(model.loss)


@pytest.mark.parametrize("stream", ["whole", "sequence"])
def test_dropout_keeps_its_masks_and_runs_inside_the_calls(stream):
    check(Model(stream=stream, dropout=True))


def test_the_calls_of_a_sequence_parallel_layer():
    model = Model()
    with jax.set_mesh(model.mesh):
        report = steps(model)[1].report(*model.arguments())
    ours = (s for s in report.collectives if s.exchanged_by == "ours" and s.count == LAYERS)
    found = collections.Counter((s.backward, s.recomputed, s.kind, s.steps[-1]) for s in ours)
    assert found == {
        # A reduce-scatter and the next gather are one call, unless the carry lies between.
        (False, False, "all-gather", "all_gather"): 1,
        (False, False, "all-reduce", "norm"): 1,
        (False, False, "reduce-scatter", "norm"): 1,
        (True, True, "all-gather", "all_gather"): 1,
        (True, True, "all-reduce", "norm"): 1,
        (True, False, "all-gather", "all_gather"): 1,
        (True, False, "all-reduce", "row program"): 1,
        (True, False, "reduce-scatter", "row program"): 1,
    }, report
    totals = [s for s in report.collectives if "sums over their rows" in s.reason]
    assert len(totals) == 2 and all(s.axes == ("dp", "tp") for s in totals)


def test_accumulation_donation_an_update_and_mixed_precision():
    model, optimiser = Model(dtype=BF16), optax.sgd(0.01, 0.9)

    def step(weights, state, x):
        def add(total, scale):
            return jax.tree.map(jnp.add, total, jax.grad(model.loss)(weights, x * scale)), None

        total, _ = lax.scan(add, jax.tree.map(jnp.zeros_like, weights), jnp.array([1.0, -0.5]))
        updates, state = optimiser.update(total, state)
        return optax.apply_updates(weights, updates), state

    def run(wrap):
        weights, x = model.arguments()
        fn = wrap(jax.jit(step, donate_argnums=(0, 1), compiler_options=QUICKLY))
        results = fn(weights, optimiser.init(weights), x)
        assert weights[1][0].is_deleted()
        return results

    with jax.set_mesh(model.mesh):
        assert_close(run(car.fuse), run(lambda fn: fn), 0.06)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("outside", [False, True], ids=["grad_inside", "grad_outside"])
def test_fp8_with_delayed_scaling_updates_its_scales(outside):
    """Flax hands the new scales and histories back as their own gradients."""
    mesh = Style().mesh()

    def held(x, *spec):
        return lax.with_sharding_constraint(x, NamedSharding(mesh, P(*spec)))

    class Block(linen.Module):
        @linen.compact
        def __call__(self, x):
            fp8 = {"use_bias": False, "dot_general_cls": linen.fp8_ops.Fp8DirectDotGeneralOp}
            inner = held(linen.Dense(F, **fp8)(linen.RMSNorm()(x)), "dp", None, "tp")
            return linen.RMSNorm()(held(x + linen.Dense(H, **fp8)(jnp.tanh(inner)), "dp", "tp"))

    def loss(variables, x):
        return jnp.sin(Block().apply(variables, held(x, "dp", "tp"))).sum()

    with jax.set_mesh(mesh):
        x = normal(0, B, T, H)
        args = jax.jit(Block().init)(jax.random.key(0), x), x
        fused = jax.grad(car.fuse(loss)) if outside else car.fuse(jax.grad(loss))
        before, after = (compiled(fn, *args) for fn in (jax.grad(loss), fused))
        want, got = before(*args), after(*args)
    assert any(c.kind == "ours" for c in collectives(after.as_text()))
    assert_close(got["_overwrite_with_gradient"], want["_overwrite_with_gradient"], 1e-3)
    assert_close(got["params"], want["params"], 0.05)  # A code may round the other way.


@pytest.mark.needs(kernels=("emulated", "cuda"), ranks=("devices", "processes"), world=4)
@pytest.mark.needs(collectives=True)
@pytest.mark.parametrize(("axes", "stream"), [("auto", "sequence"), ("explicit", "whole")])
def test_the_kernels_run_beside_xlas_collectives(ranks, axes, stream):
    model = Model(axes, stream, devices=(*ranks(4).mesh.devices,))
    with car.connect(model.mesh, "tp") as connection, jax.set_mesh(model.mesh):
        args, first = model.arguments(), connection.epochs()
        # By its timings XLA may give a matmul to cuBLAS, whose 32 MiB would dwarf the model.
        options = {"xla_gpu_cublas_fallback": False}
        with jax.default_matmul_precision("highest"):
            before, after = (jax.jit(step).lower(*args).compile(options) for step in steps(model))
        want, *got = (jax.block_until_ready(fn(*args)) for fn in (before, after, after, after))
        connection.check()
        assert all(connection.epochs()[rank] - first[rank] >= 3 * 5 * LAYERS for rank in first)
    want, *got = (
        jax.tree.map(lambda a: np.asarray(a.addressable_data(0)), r) for r in (want, *got)
    )
    assert_close(got[0], want, 1e-3)
    assert_close(got[1:], got[:-1], 0)
    assert memory(after) <= 1.02 * memory(before)


def test_a_lossy_strategy_quantises_no_gradient():
    model = Model("explicit", "whole")
    with jax.set_mesh(model.mesh):
        text = cuda_text(jax.grad(car.fuse(model.loss, strategy="fp8_wire")), *model.arguments())
    calls = re.findall(r'call = "(\w+)\(.*? by (\w+)"', text)
    assert {name for name, exchange in calls if exchange == "fp8_wire"} == {"all_reduce_rms_norm"}
    assert "all_reduce_rows" in dict(calls)
