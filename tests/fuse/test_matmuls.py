"""`fuse` gives a call the matmuls on either side of it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_custom_ar as car
from benchmarks import models as inputs
from examples import plain as plain_model
from examples.blocks import Config
from examples.ranks import Ranks
from jax_custom_ar._fuse._compiled import collectives
from tests.support import oracle, routes
from tests.support.unfused import BF16, normal, rms_norm

H, K, N = 128, 256, 32
pytestmark = pytest.mark.needs(kernels=routes.KERNELS, ranks="devices", world=2)
FORMS = pytest.mark.parametrize("form", ["automatic", "explicit", "psum"])


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setenv("JAX_CUSTOM_AR_MATMULS", "on")


def plain(total, a, w, up, heads, r, g):
    z = r + total("bnk,kh->bnh", a, w)
    y = rms_norm(z, g)
    return (
        jnp.einsum("bnh,hf->bnf", y, up),
        jnp.einsum("bnh,hkd->kbnd", y, heads.reshape(H, -1, 8)),
        z,
    )


def transposed(total, a, w, up, heads, r, g):
    z = r + total("kbnd,hkd->bnh", a, w.reshape(H, -1, 64))
    y = rms_norm(z, g)
    return (
        jnp.einsum("bnh,fh->bnf", y, up),
        jnp.einsum("kdh,bnh->kdbn", heads.reshape(-1, 8, H), y),
        z,
    )


# The shape and the split dimension of a, w, up and heads, and then of both matmuls' results.
LAYOUTS = {
    plain: [((2, 1, K), 2), ((K, H), 0), ((H, N), 1), ((H, N), 1), 2, 0],
    transposed: [((K // 64, 2, 1, 64), 0), ((H, K), 1), ((N, H), 0), ((N, H), 0), 2, 0],
}


def outcome(form, layer, edit=lambda layer: layer):
    """The matmuls inside each compiled call, once the results are seen to agree."""
    kind = AxisType.Explicit if form == "explicit" else AxisType.Auto
    mesh = Mesh(jax.devices()[:2], "tp", axis_types=(kind,))
    *own, first, second = LAYOUTS[layer]
    specs = [*(P(*[None] * dim, "tp") for _, dim in own), P(), P()]
    shapes = [*(shape for shape, _ in own), (2, 1, H), (H,)]
    drawn = [normal(i, *shape).astype(BF16) / 4 for i, shape in enumerate(shapes)]
    args = [
        jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(drawn, specs, strict=True)
    ]
    total = functools.partial(jnp.einsum, out_sharding=P() if form == "explicit" else None)
    fn = functools.partial(edit(layer), total)
    if form == "psum":
        body = functools.partial(edit(layer), lambda *a: lax.psum(jnp.einsum(*a), "tp"))
        given = (*(P(*[None] * dim, "tp") for dim in (first, second)), P())
        fn = jax.shard_map(body, mesh=mesh, in_specs=tuple(specs), out_specs=given)
    on_one_device = jax.jit(functools.partial(edit(layer), jnp.einsum))(*drawn)
    with jax.set_mesh(mesh), car.connect(mesh, "tp"):
        fused = car.fuse(jax.jit(fn))
        layouts = jax.jit(fn).lower(*args).compile().output_shardings
        for got, want, layout in zip(fused(*args), on_one_device, layouts, strict=True):
            assert got.shape == want.shape and got.sharding.is_equivalent_to(layout, got.ndim)
            assert oracle.relative_error(np.asarray(got), np.asarray(want)) < 2**-6
        found, report = collectives(fused.lower(*args).compile().as_text()), fused.report(*args)
    assert {c.kind for c in found} == {"ours"}
    assert [site.matmuls for site in report.fused] == [c.matmuls for c in found], report
    return [c.matmuls for c in found]


@FORMS
@pytest.mark.parametrize("layer", LAYOUTS)
def test_the_matmuls_on_both_sides_run_inside_the_call(form, layer):
    assert outcome(form, layer) == [3]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(("dtype", "inside"), [(BF16, 3), (np.float32, 0)])
def test_row_parallel_takes_the_next_weights(kind, dtype, inside):
    mesh = Mesh(jax.devices()[:2], "tp", axis_types=(kind,))
    shapes = (2, 4, 64), (4, 64, H), (H, N), (H, 2 * N), (2, H)
    a, w, *then, r = (normal(i, *shape).astype(dtype) / 4 for i, shape in enumerate(shapes))
    step = jax.jit(lambda a, w, then, r: car.row_parallel(a, w, "tp", then=then, residual=r))
    with jax.set_mesh(mesh), car.connect(mesh, "tp"):
        program = step.lower(a, w, then, r).compile()
        out, results = jax.device_get(program(a, w, then, r))
    assert [c.matmuls for c in collectives(program.as_text())] == [inside]
    want = np.tensordot(oracle.f64(a), oracle.f64(w), 2) + oracle.f64(r)
    assert oracle.relative_error(out.residual, want) < 2**-7
    for got, weight in zip(results, then, strict=True):
        assert oracle.relative_error(got, oracle.f64(out.norm) @ oracle.f64(weight)) < 2**-8


def with_scaled(*names):
    """XLA would have to copy such a weight for us."""

    def edit(layer):
        def edited(total, a, w, up, heads, r, g):
            weights = {"w": w, "up": up, "heads": heads}
            return layer(total, a, *(2 * v if n in names else v for n, v in weights.items()), r, g)

        return edited

    return edit


def in_a_scan(layer):
    def edited(total, a, w, up, heads, r, g):
        stacked = jax.tree.map(lambda x: x[None], (w, up, heads))
        _, results = lax.scan(lambda _, own: (None, layer(total, a, *own, r, g)), None, stacked)
        return tuple(result[0] for result in results)

    return edited


@FORMS
@pytest.mark.parametrize(
    ("edit", "inside"),
    [
        (with_scaled("w"), 0),
        (with_scaled("up"), 2),
        (with_scaled("up", "heads"), 0),
        (in_a_scan, 0),
    ],
    ids=["first", "one", "both", "scan"],
)
def test_weights_that_are_not_used_as_stored_are_left_to_xla(form, edit, inside):
    assert outcome(form, plain, edit) == [inside]


@FORMS
@pytest.mark.parametrize("setting", ["auto", "off"])
def test_small_weights_are_left_to_xla_unless_asked(monkeypatch, form, setting):
    monkeypatch.setenv("JAX_CUSTOM_AR_MATMULS", setting)
    assert outcome(form, plain) == [0]


@pytest.mark.needs(kernels="emulated")
@pytest.mark.parametrize("explicit", [False, True])
def test_the_example_model_gives_its_logits_with_every_matmul_inside(explicit):
    config = Config(
        vocab=64, hidden=128, intermediate=256, layers=2, heads=4, kv_heads=2, head_dim=32
    )
    mesh = Ranks.on_mesh(2, explicit=explicit).mesh
    params, cache = inputs.params(config, mesh), inputs.cache(config, mesh, 3, 8)
    args = params, inputs.tokens(config, mesh, (3, 1)), cache, 5
    step = jax.jit(functools.partial(plain_model.forward, config))
    with car.connect(mesh, mesh.axis_names[0]):
        got, want = (np.asarray(fn(*args)[0]) for fn in (car.fuse(step), step))
        report = car.fuse(step).report(*args)
    assert oracle.relative_error(got, want) < 2**-5
    # The logits are float32, so the last matmul is XLA's.
    assert [site.matmuls for site in report.fused] == [3, 4, 3, 0], report
