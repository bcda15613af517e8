"""`fuse` takes whatever follows a sum row by row, and sums as models make them."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jax_custom_ar as car
from tests.fuse.models import Style
from tests.fuse.programs import both, compiled, exchanges, gradient
from tests.support.row_functions import FORMS, centred, form_operands, rms
from tests.support.unfused import BF16, F32, assert_close, cuda_calls, cuda_text, normal, on_mesh

pytestmark = pytest.mark.filterwarnings("ignore::jax_custom_ar.NothingFusedWarning")

B, T, F, H = 2, 4, 16, 64
WAYS = ("psum", "auto", "explicit")
ARITHMETIC = re.compile(r"stablehlo\.(add|multiply|subtract|divide|rsqrt|reduce|select|tanh)\b")


class Layer:
    """A function of `dot`, which sums over ranks, and of arrays with these specs."""

    def __init__(self, way, form, *arrays, shape=(2, 2), out=None):
        self.mesh = Style("explicit" if way == "explicit" else "auto", shape=shape).mesh()
        specs = tuple(spec for _, spec in arrays)
        with jax.set_mesh(self.mesh):
            self.args = jax.device_put(tuple(array for array, _ in arrays), specs)
        out = P("dp") if out is None else out

        def dot(a, w, *sizes):
            multiply = lax.ragged_dot if sizes else jnp.dot
            if way == "psum":
                return lax.psum(multiply(a, w, *sizes), "tp")
            return multiply(a, w, *sizes, out_sharding=out if way == "explicit" else None)

        self.fn = lambda *args: form(dot, *args)
        if way == "psum":
            self.fn = jax.shard_map(self.fn, in_specs=specs, out_specs=out)

    def check(self, sums=1):
        """The sites, once all exchanges are ours and the values agree."""
        with jax.set_mesh(self.mesh):
            assert both(self.fn, self.args)[1] == {"ours": sums}
            return car.fuse(self.fn).report(*self.args).fused


A, W = (normal(0, B, T, F), P("dp", None, "tp")), (normal(1, F, H) / 4, P("tp"))
R, G = (normal(2, B, T, H), P("dp")), (normal(3, H), P())


def with_form(way, name, **options):
    operands = form_operands((B, T, H), F32)
    arrays = [(a, P("dp") if a.ndim > 1 else P()) for a in operands]
    return Layer(
        way, lambda dot, a, w, *rest: FORMS[name](dot(a, w), *rest), A, W, *arrays, **options
    )


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", FORMS)
def test_a_form_is_one_call(name, way):
    assert len(with_form(way, name).check()) == 1


@pytest.mark.parametrize("name", FORMS)
def test_none_of_a_form_is_left_outside_the_call(name):
    layer = with_form("explicit", name)
    with jax.set_mesh(layer.mesh):
        assert not ARITHMETIC.findall(cuda_text(car.fuse(layer.fn), *layer.args))


@pytest.mark.needs(kernels=("emulated", "cuda"), ranks="devices", world=4)
@pytest.mark.parametrize("way", WAYS)
def test_a_form_runs_in_the_kernel(way):
    layer = with_form(way, "adaLN-Zero")
    a, w, *rest = map(np.asarray, layer.args)
    connection = car.connect(layer.mesh, "tp", workspace_bytes=2 << 20)
    with connection, jax.set_mesh(layer.mesh), jax.default_matmul_precision("highest"):
        program = compiled(car.fuse(layer.fn), *layer.args)
        got = np.asarray(program(*layer.args))
    assert "row_program" in program.as_text() and exchanges(program) == {"ours": 1}
    assert_close(got, np.asarray(FORMS["adaLN-Zero"](a @ w, *rest)))


@pytest.mark.parametrize("way", WAYS)
def test_the_gradient_is_the_models_and_takes_no_more_exchanges(way):
    layer = with_form(way, "adaLN-Zero")
    floats = lambda *args: layer.fn(*args, layer.args[-1])  # noqa: E731
    with jax.set_mesh(layer.mesh):
        before, after = both(floats, layer.args[:-1], 1e-4, gradient)
    assert after.total() <= before.total()


@pytest.mark.parametrize("way", WAYS)
def test_the_call_waits_for_a_modulation_that_the_next_block_computes(way):
    def blocks(dot, a, w, r, g, c, matrices):
        for matrix in matrices:
            shift, scale, gate = jnp.split(c @ matrix, 3, -1)
            y = centred(r) * (1 + scale) + shift
            r = r + gate * dot(a * (y @ g)[..., None] / 8, w)
        return r

    conditions = (normal(4, B, 1, 8), P("dp")), (normal(5, 3, 8, 3 * H) / 4, P())
    layer = Layer(way, blocks, A, W, R, G, *conditions, shape=(1, 4))
    layer.check(sums=3)
    with jax.set_mesh(layer.mesh):
        programs = re.findall(r"1;sum[\w ;]*", str(jax.make_jaxpr(car.fuse(layer.fn))(*layer.args)))
    # The gate, the residual, the scale and the shift. JAX prints equal calls once.
    assert max(program.count("input") for program in programs if "reduce" in program) == 4


@pytest.mark.parametrize("way", WAYS)
def test_a_call_does_not_wait_past_another_that_reads_its_result(way):
    def form(dot, a, w):
        one, other = (y - y.max(-1, keepdims=True) for y in [dot(a, w), dot(a * a, w)])
        outside = jnp.sin(other)
        return outside, jnp.tanh(one), other * one

    layer = Layer(way, form, A, W)
    with jax.set_mesh(layer.mesh):
        fused = compiled(car.fuse(layer.fn, strategy="one_shot"), *layer.args)
        assert_close(fused(*layer.args), compiled(layer.fn, *layer.args)(*layer.args))
    assert exchanges(fused) == {"ours": 2}


@pytest.mark.parametrize("way", WAYS)
def test_the_halves_of_a_parallel_block_share_an_exchange(way):
    def block(dot, a, w, r, g):
        return rms((r + (dot(a, w) + g)) + (dot(jnp.sin(a), w) + 2 * g))

    assert {site.steps[-1] for site in Layer(way, block, A, W, R, G).check()} == {"row program"}


@pytest.mark.parametrize("way", WAYS)
def test_an_adapter_shares_the_exchange_of_its_base(way):
    def adapted(dot, a, w, r, g, down, up):
        return rms(r + (dot(a, w) + dot(a, down) @ up * r[..., :1] / 2)) * g

    pair = (normal(4, F, 4), P("tp")), (normal(5, 4, H), P())
    (site,) = Layer(way, adapted, A, W, R, G, *pair).check()
    assert "adapter" in site.reason and "norm" in site.steps


ROWS, SIZES = (normal(0, 8, F), P(None, "tp")), (np.array([3, 0, 5], np.int32), P())
ORDER = (np.array([5, 2, 7, 0, 3, 6, 1, 4], np.int32), P())
# JAX has no sharding rule for ragged_dot on explicit axes.
RAGGED = pytest.mark.parametrize("way", ["psum", "auto"])


@RAGGED
def test_an_adapter_for_each_row_shares_the_exchange_too(way):
    def adapted(dot, a, w, down, up, sizes, order):
        own = lax.ragged_dot(dot(a[order], down, sizes), up, sizes)[jnp.argsort(order)]
        return rms(dot(a, w) + own * order[:, None])

    pair = (normal(4, 3, F, 4), P(None, "tp")), (normal(5, 3, 4, H), P())
    assert len(Layer(way, adapted, ROWS, W, *pair, SIZES, ORDER, out=P()).check()) == 1


COMBINED = {
    "gathered": lambda y, p, order: (y[order].reshape(4, 2, H) * p.reshape(4, 2, 1)).sum(1),
    "scattered": lambda y, p, order: jax.ops.segment_sum(y * p[:, None], order // 2, 4),
    "masked": lambda y, p, order: jnp.where(p[:, None] > 0, y, 0)[order].reshape(4, 2, H).sum(1),
}


@RAGGED
@pytest.mark.parametrize("name", COMBINED)
def test_ragged_experts_are_combined_before_they_travel(name, way):
    def experts(dot, a, w, sizes, order, p):
        return rms(COMBINED[name](dot(a, w, sizes), p, order))

    arrays = ROWS, (normal(1, 3, F, H), P(None, "tp")), SIZES, ORDER, (normal(2, 8), P())
    (site,) = Layer(way, experts, *arrays, out=P()).check()
    assert site.steps[-1] == "norm" and site.nbytes == 4 * H * 4


@RAGGED
@pytest.mark.parametrize(
    "take",
    [
        lambda y, order: y.at[order + 1].get(mode="fill", fill_value=1)[:4],
        lambda y, order: jnp.where(order[:, None] > 3, y, 1)[order[:4]],
        lambda y, order: jnp.ones((4, H)).at[order // 2].add(y),
    ],
    ids=["filled", "selected", "added_to"],
)
def test_a_constant_among_the_rows_is_not_counted_once_a_rank(take, way):
    def experts(dot, a, w, sizes, order):
        return rms(take(dot(a, w, sizes), order))

    arrays = ROWS, (normal(1, 3, F, H), P(None, "tp")), SIZES, ORDER
    Layer(way, experts, *arrays, out=P()).check()


@pytest.mark.parametrize("way", WAYS)
def test_only_the_last_tokens_rows_travel(way):
    layer = Layer(way, lambda dot, a, w, r, g: rms((r + (dot(a, w) + g))[:, -1]) * g, A, W, R, G)
    (site,) = layer.check()
    assert site.nbytes == B // 2 * H * 4 and site.steps[-1] in ("norm", "row program")


@pytest.mark.parametrize("way", WAYS)
def test_a_scans_carry_with_a_stream_axis_is_normed_by_the_call_before(way):
    def model(dot, a, w, r, g):
        def layer(streams, gain):
            normed = rms(streams[:, :, 0]) * gain
            return streams + (y := dot(a * (normed @ g)[..., None], w))[:, :, None] / 8, (
                y,
                -y,
                2 * y,
            )

        return lax.scan(layer, r[:, :, None], jnp.stack([g, 1 - g, g * g]))[
            0
        ]  # The rest is unused.

    (site,) = Layer(way, model, A, W, R, G).check()
    assert "across the scan's carry" in site.reason


@pytest.mark.parametrize("columns", [None, "tp"])
@pytest.mark.parametrize("norm", [rms, centred], ids=["rms", "centred"])
def test_a_scans_norm_comes_early_only_where_the_partitioner_allows_the_call(norm, columns):
    def model(dot, a, w, r, g):
        def layer(r, gain):
            y = dot(a * (norm(r) * gain @ g)[..., None] / 8, w)
            y = lax.with_sharding_constraint(y, P("dp", None, columns))
            return lax.with_sharding_constraint(r + jnp.tanh(y), P("dp", None, columns)), None

        return lax.scan(layer, r, jnp.stack([g, 1 - g, g * g]))[0]

    layer = Layer("auto", model, A, W, (R[0], P("dp", None, columns)), G)
    with jax.set_mesh(layer.mesh):
        before, after = both(layer.fn, layer.args)
        text = compiled(car.fuse(layer.fn), *layer.args).as_text()
    assert after.total() == before.total()
    (own_norm,) = re.findall(r" rsqrt\(.*", text)  # A row program divides by the root.
    assert ("while/body" in own_norm) == bool(columns)


@pytest.mark.parametrize("way", ["auto", "explicit"])
def test_a_table_with_two_indices_and_its_base_share_an_exchange(way):
    def embedding(dot, table, tables, up, tokens):
        out = P("dp") if way == "explicit" else None
        own = tables.at[tokens % 3, tokens].get(out_sharding=out)
        return table.at[tokens].get(out_sharding=out) + own @ up

    tables = (normal(0, F, H), P("tp")), (normal(1, 3, F, 4), P(None, "tp")), (normal(2, 4, H), P())
    tokens = np.arange(B * T, dtype=np.int32).reshape(B, T) * 7 % F, P("dp")
    Layer(way, embedding, *tables, tokens).check()


@pytest.mark.parametrize("way", ["auto", "explicit"])
def test_heads_that_the_partitioner_scatters_keep_their_call(way):
    def heads(dot, a, w, g):
        spec = P("dp", None, "tp")
        q = jnp.einsum("btf,fnd->btnd", a, w, out_sharding=spec if way == "explicit" else None)
        q = q if way == "explicit" else lax.with_sharding_constraint(q, spec)
        return jnp.tanh(rms(q) * g)

    (site,) = Layer(way, heads, A, (normal(1, F, 4, H), P("tp")), G).check()
    assert (site.kind, site.steps[-1]) == ("reduce-scatter", "row program")


def test_a_split_operand_is_not_gathered_for_results_that_are_split():
    def fn(dot, a, w, r):
        return jnp.tanh(lax.with_sharding_constraint(dot(a, w), P("dp"))) * r

    layer = Layer("auto", fn, A, W, (R[0], P("dp", None, "tp")))
    with jax.set_mesh(layer.mesh):
        before, after = both(layer.fn, layer.args)
    assert after.total() == before.total() == 1


def psum(x):
    return lax.psum(x, "tp")


def test_a_learned_factor_adds_no_exchange_to_the_gradient():
    fn = on_mesh(lambda x, g: rms(psum(x @ normal(1, H, H)) * g))
    before, after = both(fn, (normal(0, 4, T, H), G[0]), 1e-4, gradient)
    assert after.total() == before.total()


def test_a_program_ends_at_what_a_kernel_lacks_and_says_so():
    fn, x = on_mesh(lambda x: jnp.sin(jnp.tanh(psum(x))) * 2), normal(0, 4, T, H)
    (site,) = car.fuse(fn).report(x).fused
    assert "ends at sin" in site.reason
    assert re.findall(r"stablehlo\.(sine|tanh)", cuda_text(car.fuse(fn), x)) == ["sine"]


def test_very_long_arithmetic_is_shared_with_xla():
    def fn(x, g):
        y = psum(x)
        for _ in range(400):
            g, y = jnp.tanh(g), jnp.tanh(y)
        return jnp.tanh(psum(x * y)) * g

    traced = jax.make_jaxpr(car.fuse(on_mesh(fn)))(normal(0, 4, T, H), G[0])
    assert str(traced).count("all_reduce_rows") == 2


def test_equal_results_are_stored_once():
    fn = on_mesh(lambda x: [jnp.tanh(y).astype(BF16) for y in [psum(x)] * 5])
    assert 'results = "out0"' in cuda_text(car.fuse(fn), normal(0, 4, T, H))
    both(fn, [normal(0, 4, T, H)], 2**-7)


def test_a_program_that_is_too_large_is_cut_short():
    def fn(x, vectors):
        y = psum(x)
        for vector in vectors:
            y = jnp.tanh(y) * vector
        return y

    args = normal(0, 4, T, H), [normal(seed, H) for seed in range(20)]
    assert cuda_text(car.fuse(on_mesh(fn)), *args).count("stablehlo.multiply") == 4
    both(on_mesh(fn), args)


@pytest.mark.parametrize(
    "shape", [(4096, 8), (2, 1027), (2, 32768)], ids=["short", "ragged", "long"]
)
def test_rows_that_do_not_suit_a_program_get_a_plain_sum(shape):
    x = jax.ShapeDtypeStruct((4, *shape), BF16)
    assert cuda_calls(car.fuse(on_mesh(lambda x: jnp.tanh(psum(x)))), x) == ["all_reduce"]


def test_the_models_own_calls_are_left_as_they_are():
    def fn(x):
        own = car.reduce_scatter(x, "tp", tiled=True)
        return jnp.tanh(psum(car.all_gather(rms(own), "tp", tiled=True)))

    x = normal(0, 4, T, H)
    assert cuda_calls(car.fuse(on_mesh(fn)), x) == [
        "all_gather",
        "all_reduce_rows",
        "reduce_scatter",
    ]
    both(on_mesh(fn), [x])
