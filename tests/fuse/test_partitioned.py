"""`fuse` on models that leave their sums to the partitioner, or keep each `psum` from its norm."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_custom_ar as car
from jax_custom_ar._fuse._compiled import collectives
from tests.fuse.models import LAYERS, H, Model, Style
from tests.fuse.programs import compiled, exchanges, matmuls
from tests.support.unfused import BF16, assert_close, normal, rms_norm

pytestmark = pytest.mark.filterwarnings("error::jax_custom_ar.NothingFusedWarning")


def on_both(*styles):
    return [dataclasses.replace(s, axes=axes) for s in styles for axes in ("auto", "explicit")]


STYLES = [
    Style("mixed"),
    *on_both(
        Style(shape=(1, 4), table=True),
        *(Style(sum=kind) for kind in ("heads", "scaled", "biased", "psum", "experts")),
        Style(fsdp=True),
        Style(hidden=True, table=True),
        Style(hidden=True, sandwich=True, table=True),
        Style(scan=True, sum="psum"),
        Style(scan=True, hidden=True, table=True, policy="names"),
    ),
]


def each(styles):
    return pytest.mark.parametrize("style", styles, ids=str)


@each(STYLES)
def test_every_sum_is_fused_and_no_collective_is_added(style):
    model = Model(style)
    args = model.arguments()
    with jax.set_mesh(model.mesh):
        report = car.fuse(model).report(*args)
        before, after = compiled(model, *args), compiled(car.fuse(model), *args)
        assert_close(after(*args), before(*args))
    calls = (1 if style.scan else LAYERS) + style.table
    assert len(report.fused) == calls + LAYERS * (style.sum == "experts"), report
    assert not report.missed and not report.note, report
    assert exchanges(after)["ours"] == calls and not exchanges(after)["all-reduce"]
    assert exchanges(after).total() <= exchanges(before).total()
    assert matmuls(after) == matmuls(before)
    if style.hidden:  # All that is still gathered is the norms' weights, at once and in no loop.
        (gather,) = (c for c in collectives(after.as_text()) if c.kind != "ours")
        weights = 1 + LAYERS * (1 + style.sandwich)
        assert gather.type == f"float32[2,{weights * H // 2}]" and "/while/" not in gather.name


TRAINED = on_both(
    Style(table=True),
    Style(sum="experts"),
    Style(hidden=True, sandwich=True),
    Style(scan=True, sum="scaled"),
    *(Style(scan=True, policy=policy) for policy in ("nothing", "names", "dots")),
)


@each(TRAINED)
def test_gradients_are_unchanged_and_nothing_more_is_recomputed(style):
    model = Model(style)
    args = model.arguments()
    with jax.set_mesh(model.mesh):
        before, after = (
            compiled(jax.value_and_grad(f), *args, merged=False)
            for f in (model.loss, car.fuse(model.loss))
        )
        assert_close(after(*args), before(*args), 1e-4)
    assert matmuls(after) == matmuls(before)
    assert exchanges(after).total() <= exchanges(before).total()
    assert exchanges(after)["ours"]


@each(on_both(Style(), Style(scan=True, policy="nothing")))
def test_a_training_step_gives_its_backward_sums_row_programs(style):
    model = Model(style)
    args, step = model.arguments(), jax.grad(model.loss)
    with jax.set_mesh(model.mesh):
        report = car.fuse(step).report(*args)
        before, after = compiled(step, *args), compiled(car.fuse(step), *args)
        assert_close(after(*args), before(*args), 1e-4)
    alone = [site for site in report.fused if site.backward and "row program" in site.steps]
    # One for the head, and one for each layer. The weights' gradients stay in one collective.
    assert len(alone) == 1 + (1 if style.scan else LAYERS), report
    assert exchanges(after).total() <= exchanges(before).total()


def block(a, w, r):
    return rms_norm(r + a @ w)


def placed(*specs, shape=(2, 2), rows=8):
    mesh = Style(shape=shape).mesh()
    arrays = normal(0, rows, 8), normal(1, 8, H), normal(2, rows, H)
    return [jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip(arrays, specs, strict=True)]


DECLINED = {
    "data_parallel": (block, (P("dp"), P(), P("dp")), "no matmul that is split"),
    "fsdp": (block, (P("dp"), P("dp"), P("dp")), "no matmul that is split"),
    "two_dimensional": (
        block,
        (P(None, "tp"), P("tp", "dp"), P(None, "dp")),
        "would need another collective",
    ),
}


@pytest.mark.parametrize("name", DECLINED)
def test_a_layout_that_has_no_call_is_compiled_as_it_was_and_says_so(name):
    fn, specs, reason = DECLINED[name]
    args = placed(*specs)
    before = compiled(fn, *args)
    with pytest.warns(car.NothingFusedWarning, match=reason):
        after = compiled(car.fuse(fn), *args)
    assert exchanges(after) == exchanges(before) and matmuls(after) == matmuls(before)
    assert after.output_shardings == before.output_shardings
    assert_close(after(*args), before(*args), 0)
    report = car.fuse(fn).report(*args)
    assert not report.fused and len(report.missed) == exchanges(before)["all-reduce"]


def test_the_report_gives_each_unfused_sum_its_line():
    def fn(a, w, r):
        total = a.sum()
        return block(a, w, r), total

    report = car.fuse(fn).report(*placed(P(None, "tp"), P("tp"), P()))
    (fused,), (missed,) = report.fused, report.missed
    assert f"test_partitioned.py:{block.__code__.co_firstlineno + 1}:" in fused.source
    assert f"test_partitioned.py:{fn.__code__.co_firstlineno + 1}:" in missed.source
    assert (missed.operand, missed.exchanged_by) == ("float32[]", "xla")


def used_twice(a, w, r):
    total = a @ w
    return rms_norm(r + total), jnp.sin(total)


def across_a_scan(a, w, r):
    def layer(h, _):
        return h + (a * rms_norm(h).max(-1)[:, None]) @ w, None

    return lax.scan(layer, r, length=2)[0]


@pytest.mark.filterwarnings("ignore::jax_custom_ar.NothingFusedWarning")
@pytest.mark.parametrize(
    ("fn", "reason", "before_norm"),
    [
        (used_twice, "has another user", True),
        (across_a_scan, "leaves its scan", True),
        (lambda a, w, r: rms_norm(jnp.sin(a @ w)), "goes into sin", False),
    ],
    ids=["used_twice", "across_a_scan", "sin"],
)
def test_the_report_says_whether_a_norm_follows_a_missed_sum(fn, reason, before_norm, monkeypatch):
    monkeypatch.setattr("jax_custom_ar._fuse.match._rows.suits_a_program", lambda *_: False)
    monkeypatch.setattr("jax_custom_ar._fuse._rotation.heads", lambda _: ())
    report = car.fuse(fn).report(*placed(P(None, "tp"), P("tp"), P()))
    (site,) = (site for site in report.missed if site.operand == f"float32[8,{H}]")
    assert reason in site.reason and site.before_norm == before_norm


@pytest.mark.filterwarnings("ignore::jax_custom_ar.NothingFusedWarning")
@pytest.mark.filterwarnings("ignore::jax_custom_ar.NothingFusedWarning")
def test_sums_on_one_line_each_have_their_own_reason():
    def fn(a, w, r):
        rows, columns = (NamedSharding(jax.typeof(a).sharding.mesh, P(*s)) for s in specs)
        summed = lambda x, to: lax.with_sharding_constraint(x @ w, to)  # noqa: E731
        y = rms_norm(r + summed(a, rows))
        return y, summed(a * y.max(), columns)

    specs = ("tp",), (None, "dp")
    with car.declare_topology(car.Topology(2, "pcie")):
        report = car.fuse(fn).report(*placed(P(None, "tp"), P("tp"), P("tp")))
    reasons = {site.before_norm: site.reason for site in report.missed if "[]" not in site.operand}
    assert "PCIe" in reasons[True] and "columns" not in reasons[True]
    assert "columns" in reasons[False] and "PCIe" not in reasons[False]


@pytest.mark.filterwarnings("ignore::jax_custom_ar.NothingFusedWarning")
@pytest.mark.parametrize(("rows", "by"), [(8, "ours"), (1 << 24, "xla")])
def test_a_sum_with_no_norm_is_ours_only_where_the_plan_says_that_it_wins(rows, by):
    mesh = Style(shape=(1, 8)).mesh()
    a = jax.ShapeDtypeStruct((rows, 8), np.float32, sharding=NamedSharding(mesh, P(None, "tp")))
    w = jax.ShapeDtypeStruct((8, H), np.float32, sharding=NamedSharding(mesh, P("tp")))
    (site,) = car.fuse(lambda a, w: a @ w).report(a, w).missed
    assert site.exchanged_by == by and ("psum is fastest" in site.reason) == (by == "xla")


@pytest.mark.parametrize("mode", ["fill", "clip"])
def test_a_look_up_out_of_range_gives_what_it_gave(mode):
    def fn(table, tokens):
        return rms_norm(
            jnp.take(table, tokens, axis=0, mode=mode, fill_value=2 if mode == "fill" else None)
        )

    args = placed(P("tp"), P(), P())[0], np.array([0, 3, 4, 7, 8, 99, -1, -99], np.int32)
    assert len(car.fuse(fn).report(*args).fused) == 1
    assert_close(compiled(car.fuse(fn), *args)(*args), fn(*jax.device_get(args)))


def matmul_by_token(y, w):
    scale = jnp.abs(y).max(-1, keepdims=True) / 448
    return (y / scale).astype(jnp.float8_e4m3fn).astype(y.dtype) @ w * scale


def matmul_by_group(y, w):
    groups = y.reshape(len(y), -1, 8)
    scale = jnp.abs(groups).max(-1, keepdims=True) / 448
    codes = (groups / scale).astype(jnp.float8_e4m3fn)
    return (codes.astype(y.dtype) * scale).reshape(y.shape) @ w


def matmul_by_repeated_scales(y, w):
    scale = jnp.repeat(jnp.abs(y.reshape(len(y), -1, 8)).max(-1) / 448, 8, -1)
    return ((y / scale).astype(jnp.float8_e4m3fn).astype(y.dtype) * scale) @ w


FP8_MATMULS = [matmul_by_token, matmul_by_group, matmul_by_repeated_scales]


@pytest.mark.parametrize("scan", [False, True])
@pytest.mark.parametrize("matmul", FP8_MATMULS)
@pytest.mark.parametrize("axes", ["auto", "explicit"])
def test_a_quantiser_after_the_partitioners_sum(axes, matmul, scan):
    def layer(r, weights):
        up, down = weights
        out = {"out_sharding": P("dp")} if axes == "explicit" else {}
        return r + jnp.matmul(matmul(rms_norm(r), up), down, **out), None

    def fn(r, ups, downs):
        if scan:
            r, _ = lax.scan(layer, r, (ups, downs))
        else:
            for weights in zip(ups, downs, strict=True):
                r, _ = layer(r, weights)
        return matmul(rms_norm(r), ups[0])

    arrays = normal(0, 8, H), normal(1, 2, H, 8), normal(2, 2, 8, H)
    with jax.set_mesh(Style(axes).mesh()):
        args = jax.device_put(arrays, (P("dp"), P(None, None, "tp"), P(None, "tp")))
        steps = [site.steps for site in car.fuse(fn).report(*args).fused]
        assert steps == [("psum", "residual", "norm", "fp8")] * (1 if scan else 2)
        assert_close(*(compiled(f, *args)(*args) for f in (car.fuse(fn), fn)))


@pytest.mark.parametrize("matmul", FP8_MATMULS)
@pytest.mark.parametrize("axes", ["auto", "explicit"])
def test_a_bias_inside_a_shard_map_and_a_quantiser_inside_the_next(axes, matmul):
    mesh = Style(axes).mesh()

    @jax.shard_map(
        mesh=mesh, in_specs=(P("dp", "tp"), P("tp"), P()), out_specs=P("dp"), check_vma=False
    )
    def first(a, w, bias):
        return lax.psum(a @ w, "tp") + bias

    second = jax.shard_map(
        matmul, mesh=mesh, in_specs=(P("dp"), P(None, "tp")), out_specs=P("dp", "tp")
    )

    def fn(a, w, bias, r, up):
        return second(rms_norm(r + first(a, w, bias)), up)

    arrays = normal(0, 8, 8), normal(1, 8, H), normal(2, H), normal(3, 8, H), normal(4, H, 8)
    specs = P("dp", "tp"), P("tp"), P(), P("dp"), P(None, "tp")
    with jax.set_mesh(mesh):
        args = jax.device_put(arrays, specs)
        (site,) = car.fuse(fn).report(*args).fused
        assert site.steps == ("psum", "bias", "residual", "norm", "fp8")
        assert_close(*(compiled(f, *args)(*args) for f in (car.fuse(fn), fn)))


def test_a_matmul_inside_a_shard_map_over_the_data_axis():
    args = placed(P("dp", "tp"), P("tp"), P("dp"))
    specs = {"in_specs": (P("dp"), P(), P("dp")), "out_specs": P("dp")}
    fn = jax.shard_map(block, mesh=args[0].sharding.mesh, axis_names={"dp"}, **specs)
    after = compiled(car.fuse(fn), *args)
    assert exchanges(after) == {"ours": 1}
    assert_close(after(*args), block(*jax.device_get(args)))


@pytest.mark.needs(kernels=("emulated", "cuda"), ranks=("devices", "processes"), world=2)
@each(on_both(Style(table=True), Style(sum="experts", sandwich=True), Style(scan=True, table=True)))
def test_the_kernels_run(ranks, style):
    group = ranks(2)
    mesh = dataclasses.replace(style, shape=(1, 2)).mesh([*group.mesh.devices])
    model = Model(style, mesh)
    args = model.arguments()
    with group.kernels_ran(LAYERS + style.table), jax.set_mesh(mesh):
        logits = car.fuse(jax.jit(model))(*args)
        shards = [(s.index, np.asarray(s.data)) for s in logits.addressable_shards]
    alone = Model(
        dataclasses.replace(style, shape=(1, 1)), Style(shape=(1, 1)).mesh(jax.local_devices())
    )
    want = np.asarray(jax.jit(alone)(*alone.arguments()))
    for index, got in shards:
        assert_close(got, want[index], 1e-4)


class Layer(nn.Module):
    dtype: object
    norm_dtype: object

    @nn.compact
    def __call__(self, h, _):
        def dense(features, names):
            init = nn.with_partitioning(nn.initializers.lecun_normal(), names)
            ones = nn.initializers.ones
            return nn.Dense(features, dtype=self.dtype, kernel_init=init, bias_init=ones)

        y = nn.RMSNorm(dtype=self.norm_dtype)(h)
        out = dense(H, ("tp", None))(nn.gelu(dense(2 * H, (None, "tp"))(y)))
        return h + nn.Dropout(0.1, deterministic=True)(out), None


@pytest.mark.parametrize("norm_dtype", [None, BF16], ids=["float32_norm", "bfloat16_norm"])
@pytest.mark.parametrize("stream", [BF16, np.float32], ids=["bfloat16", "float32"])
def test_flax_layers_with_float32_parameters_in_a_generation_loop(stream, norm_dtype):
    options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": LAYERS}
    stack = nn.scan(nn.remat(Layer), metadata_params={nn.PARTITION_NAME: None}, **options)
    net = stack(BF16, norm_dtype)
    h, mesh = normal(0, 4, H, dtype=stream), Style().mesh()
    boxed = net.init(jax.random.key(0), h, None)
    params = jax.device_put(nn.unbox(boxed), nn.get_sharding(boxed, mesh))

    def generate(params, h, net=net):
        def step(state):
            return state[0] + 1, jnp.tanh(net.apply(params, state[1], None)[0])

        return lax.while_loop(lambda state: state[0] < 2, step, (0, h))[1]

    args = params, jax.device_put(h, NamedSharding(mesh, P("dp")))
    (site,) = car.fuse(generate).report(*args).fused
    assert site.steps == ("psum", "bias", "residual", "norm")
    exact = generate(jax.tree.map(np.asarray, params), np.asarray(h, np.float32), stack(None, None))
    as_written = {"xla_allow_excess_precision": False}  # Or XLA skips the model's own roundings.
    both = (jax.jit(f, compiler_options=as_written) for f in (car.fuse(generate), generate))
    ours, theirs = (f(*args) for f in both)
    errors = [np.linalg.norm(np.asarray(y, np.float32) - exact) for y in (ours, theirs)]
    assert ours.dtype == theirs.dtype
    assert 0 < errors[0] <= 1.25 * errors[1]  # Both round to bfloat16, in different places.


def test_a_weight_that_comes_from_a_later_chain():
    def fn(a, w, r):
        first, second = a @ w, (a * a) @ w
        z, later = r + first, r + second
        return rms_norm(z, later[0]), rms_norm(later)

    args = placed(P(None, "tp"), P("tp"), P())
    assert_close(*(compiled(f, *args)(*args) for f in (car.fuse(fn, strategy="one_shot"), fn)))


def test_a_weight_that_the_jitted_function_closes_over():
    a, w, r = placed(P(None, "tp"), P("tp"), P())

    def fn(a, r):
        return rms_norm(r + a @ w)

    ours, theirs = (compiled(f, a, r) for f in (car.fuse(fn), fn))
    assert (exchanges(ours), exchanges(theirs)) == ({"ours": 1}, {"all-reduce": 1})
    assert_close(ours(a, r), theirs(a, r))
