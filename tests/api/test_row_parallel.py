"""`row_parallel` and `rms_norm` on whole arrays, over automatic and explicit mesh axes."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_custom_ar as car
from jax_custom_ar._rules import _lowering
from tests.support import unfused
from tests.support.unfused import assert_close, cuda_calls, cuda_text, normal

B, S, K, H = 4, 2, 8, 32
A, KERNEL, RESIDUAL, WEIGHT = normal(0, B, S, K), normal(1, K, H), normal(2, B, S, H), normal(3, H)
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
KINDS = {"auto": (AUTO, AUTO), "explicit": (EXPLICIT, EXPLICIT), "mixed": (EXPLICIT, AUTO)}


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("dp", "tp"), KINDS[kind], devices=jax.devices()[:4])


@pytest.fixture(params=KINDS)
def mesh(request):
    return mesh_of(request.param)


def put(mesh, array, *spec):
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


def arguments(mesh, rows=("dp", None)):
    a, residual = put(mesh, A, *rows, "tp"), put(mesh, RESIDUAL, *rows)
    return a, put(mesh, KERNEL, "tp"), residual, put(mesh, WEIGHT)


def layer(a, w, residual, weight, **options):
    return car.row_parallel(a, w, "tp", residual=residual, weight=weight, **options)


def plain(a, w, residual, weight):
    return unfused.epilogue(a @ w, residual, weight)


def collectives(compiled):
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    return re.findall(rf" ({kinds})(?:-start)?\(", compiled.as_text())


def has_layout(array, mesh, *spec):
    return array.sharding.is_equivalent_to(NamedSharding(mesh, P(*spec)), array.ndim)


def test_the_sum_is_the_only_exchange_and_rows_stay_on_their_devices(mesh):
    args = arguments(mesh)
    compiled = jax.jit(functools.partial(layer, strategy="xla")).lower(*args).compile()
    assert collectives(compiled) == ["all-reduce"]
    out = compiled(*args)
    assert_close(out, plain(A, KERNEL, RESIDUAL, WEIGHT))
    assert has_layout(out.norm, mesh, "dp") and has_layout(out.residual, mesh, "dp")
    assert cuda_calls(layer, *args) == ["all_reduce_rms_norm"]
    assert f"-> (tensor<{B // 2}x{S}x{H}xf32>," in cuda_text(layer, *args)


def test_gradients(mesh):
    def grads(fn):
        return jax.jit(jax.grad(lambda *args: jnp.sin(fn(*args).norm).sum(), range(4)))

    with jax.set_mesh(mesh):
        got = grads(layer)(*arguments(mesh))
    assert_close(got, grads(plain)(A, KERNEL, RESIDUAL, WEIGHT), 1e-4)


@pytest.mark.parametrize(("kind", "row_spec"), [("auto", P(None, "dp")), ("explicit", None)])
def test_the_sequence_may_be_the_split_dimension(kind, row_spec):
    args = arguments(mesh_of(kind), (None, "dp"))
    fn = functools.partial(layer, row_spec=row_spec, strategy="xla")
    assert collectives(jax.jit(fn).lower(*args).compile()) == ["all-reduce"]


def test_a_sharded_residual_keeps_its_shape(mesh):
    a, w, _, weight = arguments(mesh)
    out = layer(a, w, put(mesh, RESIDUAL, ("dp", "tp")), weight, shard_residual=True)
    assert_close(out, plain(A, KERNEL, RESIDUAL, WEIGHT))
    assert has_layout(out.residual, mesh, ("dp", "tp")) and has_layout(out.norm, mesh, "dp")


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_swizzled_scales_cover_all_the_rows(kind):
    quant = car.NVFP4(0.01, "swizzled")
    out = layer(*arguments(mesh_of(kind)), quant=quant)
    whole = jax.jit(lambda z: car.rms_norm(z, weight=WEIGHT, quant=quant))(np.asarray(out.residual))
    assert out.norm is None
    for got, want in ((out.quant, whole.quant), (out.scales, whole.scales)):
        np.testing.assert_array_equal(np.asarray(got, np.float32), np.asarray(want, np.float32))


def test_host_arrays_a_given_mesh_and_two_summed_axes(mesh):
    out = car.row_parallel(A[0, 0], KERNEL, ("dp", "tp"), mesh=mesh)
    assert_close(out, unfused.epilogue(A[0, 0] @ KERNEL))


@pytest.mark.needs(ranks="devices")
def test_row_parallel_runs_the_kernels(ranks):
    group = ranks(4)
    args = [put(group.mesh, A, None, None, "tp"), put(group.mesh, KERNEL, "tp")]
    args += [put(group.mesh, RESIDUAL), put(group.mesh, WEIGHT)]
    with group.kernels_ran():
        out = jax.device_get(layer(*args, precision="highest"))
    assert_close(out, plain(A, KERNEL, RESIDUAL, WEIGHT))


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"mesh": None}, ValueError, "mesh is None and no argument is on one"),
        ({"axis_name": "ep"}, ValueError, "axis_name is 'ep'"),
        ({"w": KERNEL.T}, ValueError, r"w has \(32, 8\); pass \[..., k\] and \[k, h\]"),
        ({"a": A[..., :3], "w": KERNEL[:3]}, ValueError, "w has 3 rows, but 2 ranks"),
        ({"a": np.ones(K, int), "w": np.ones((K, H), int)}, TypeError, "a @ w has dtype int32"),
        ({"residual": RESIDUAL[0]}, ValueError, r"residual has shape \(2, 32\)"),
        ({"row_spec": P("tp")}, ValueError, "row_spec is .* over some of the axes"),
        ({"w_scale": WEIGHT[:3]}, ValueError, r"w_scale has shape \(3,\), but w has 32 columns"),
        ({"row_spec": "dp"}, TypeError, "row_spec is 'dp'"),
        ({"a": A[:3, 0], "shard_residual": True}, ValueError, "multiple of its 2 ranks"),
        ({"epsilon": 1}, TypeError, "epsilon is not an option"),
    ],
)
def test_bad_arguments(changes, error, words):
    with pytest.raises(error, match=words):
        car.row_parallel(
            **{"a": A, "w": KERNEL, "axis_name": "tp", "mesh": mesh_of("auto")} | changes
        )


def test_inside_shard_map_it_names_the_call_to_use():
    with pytest.raises(ValueError, match=r"inside a shard_map.*all_reduce_rms_norm"):
        jax.eval_shape(unfused.on_mesh(lambda a: car.row_parallel(a, KERNEL, "tp")), A)


def local(x, residual, weight):
    return car.rms_norm(x, residual=residual, weight=weight, quant=car.DynamicFP8(), keep_norm=True)


def test_rms_norm_leaves_sharded_rows_where_they_are(mesh):
    args = put(mesh, RESIDUAL, "dp", "tp"), put(mesh, -RESIDUAL / 3, "dp", "tp"), put(mesh, WEIGHT)
    compiled = jax.jit(local).lower(*args).compile()
    assert not collectives(compiled)
    out = compiled(*args)
    assert all(has_layout(array, mesh, "dp", "tp") for array in jax.tree.leaves(out))
    assert_close(out, jax.jit(local)(*jax.device_get(args)), 0)


@pytest.mark.needs(kernels=("emulated", "cuda"), ranks="devices")
@pytest.mark.parametrize("kind", KINDS)
def test_rms_norm_runs_the_kernel_on_each_devices_own_rows(kind):
    mesh = mesh_of(kind)
    args = put(mesh, RESIDUAL, "dp", "tp"), put(mesh, -RESIDUAL / 3, "dp", "tp"), put(mesh, WEIGHT)
    compiled = jax.jit(local).lower(*args).compile()
    assert f"rms_norm(float32[{B // 2},{S // 2},{H}], dynamic_fp8)" in compiled.as_text()
    assert not collectives(compiled)
    assert_close(compiled(*args), jax.jit(local)(*jax.device_get(args)), 0)


@pytest.mark.needs(kernels=("emulated", "cuda"), ranks="devices")
@pytest.mark.parametrize("shape", [(2, 2), (1, 4)])
def test_a_call_beside_an_automatic_axis_runs_the_kernel_on_the_rows_that_xla_gives_it(shape):
    mesh = jax.make_mesh(shape, ("dp", "tp"), KINDS["auto"], devices=jax.devices()[:4])

    @jax.shard_map(mesh=mesh, in_specs=(P("tp"), P()), out_specs=P(), axis_names={"tp"})
    def block(x, residual):
        total = car.all_reduce(x[0], "tp", strategy="one_shot")
        return car.all_reduce_rms_norm(x[0], "tp", residual=residual + total, strategy="one_shot")

    x = normal(0, shape[1], B, S, H)
    args = put(mesh, x, "tp", "dp"), put(mesh, RESIDUAL, "dp")
    with car.connect(mesh, "tp") as connection:
        compiled, before = jax.jit(block).lower(*args).compile(), connection.epochs()
        out = jax.device_get(compiled(*args))
        assert connection.epochs() == {rank: epoch + 2 for rank, epoch in before.items()}
    assert f"all_reduce_rms_norm(float32[{B // shape[0]},{S},{H}])" in compiled.as_text()
    assert not collectives(compiled)
    assert_close(out, unfused.epilogue(2 * x.sum(0), RESIDUAL))


def test_an_exported_call_beside_an_automatic_axis_is_plain_jax_and_warns(monkeypatch):
    monkeypatch.setattr(_lowering, "_warned", set())
    specs = {"in_specs": P("tp"), "out_specs": P(), "axis_names": {"tp"}}
    fn = jax.jit(jax.shard_map(lambda x: car.all_reduce(x, "tp"), mesh=mesh_of("auto"), **specs))
    with pytest.warns(car.FallbackWarning, match="make every mesh axis manual"):
        assert "@jax_custom_ar" not in jax.export.export(fn, platforms=["cuda"])(A).mlir_module()


HEADS = normal(4, B, S, 2, 4), normal(5, 2, 4, H)
CODES = np.round(KERNEL * 8)
SCALES = np.abs(WEIGHT) / 8
BF16, E4M3 = jnp.bfloat16, jnp.float8_e4m3fn
REAL_WEIGHTS = {
    "heads": (*HEADS, {}, np.einsum("bsnd,ndh->bsh", *HEADS), np.float32),
    "int8": (A, CODES.astype(np.int8), {"w_scale": SCALES}, A @ CODES * SCALES, np.float32),
    "fp8": (A.astype(BF16), KERNEL.astype(E4M3), {"w_scale": 0.5}, None, BF16),
    "both_fp8": (A.astype(E4M3), KERNEL.astype(E4M3), {"w_scale": 0.5}, None, BF16),
    "float32": (A.astype(BF16), KERNEL, {}, None, np.float32),
    "cast": (A.astype(BF16), KERNEL, {"dtype": BF16}, None, BF16),
}


@pytest.mark.parametrize("name", REAL_WEIGHTS)
def test_the_weights_that_real_layers_have(name):
    a, w, options, x, dtype = REAL_WEIGHTS[name]
    if x is None:
        x = a.astype(np.float32) @ w.astype(np.float32) * options.get("w_scale", 1)
    residual = RESIDUAL.astype(BF16)
    out = car.row_parallel(a, w, "tp", mesh=mesh_of("auto"), residual=residual, **options)
    want = unfused.epilogue(x, residual.astype(np.float32))
    assert_close(
        out, jax.tree.map(lambda x: x.astype(dtype), want), 2**-6 if dtype is BF16 else 2e-5
    )


def test_rms_norm_on_explicit_axes_gathers_columns_and_differentiates():
    def grads(fn):
        return jax.jit(jax.grad(lambda x, w: jnp.sin(fn(x, weight=w).norm).sum(), (0, 1)))

    with jax.set_mesh(mesh := mesh_of("explicit")):
        got = grads(car.rms_norm)(put(mesh, RESIDUAL, "dp", None, "tp"), put(mesh, WEIGHT, "tp"))
    assert_close(got, grads(unfused.epilogue)(RESIDUAL, WEIGHT), 1e-4)


def test_a_vmap_over_an_explicit_axis():
    def one(a, w):
        return car.rms_norm(car.row_parallel(a, w, "tp", strategy="xla").residual).norm

    fn, args = jax.vmap(one, (0, None)), arguments(mesh_of("explicit"))[:2]
    compiled = jax.jit(fn).lower(*args).compile()
    if jax.__version_info__ >= (0, 11):  # 0.10 gathers the batch around any shard_map.
        assert collectives(compiled) == ["all-reduce"]
    assert_close(compiled(*args), unfused.rms_norm(A @ KERNEL))


@pytest.mark.parametrize("kind", [car.ExpertSum, car.ExpertGather])
def test_rms_norm_of_an_expert_source_stays_sharded(kind):
    mesh = mesh_of("explicit")
    if kind is car.ExpertSum:
        x = kind(put(mesh, RESIDUAL, None, "dp"), put(mesh, A[..., 0], None, "dp"))
    else:
        x = kind(put(mesh, KERNEL), put(mesh, np.arange(8, dtype=np.int32).reshape(4, 2), "dp"))
    compiled = jax.jit(car.rms_norm).lower(x).compile()
    assert not collectives(compiled) and has_layout(compiled(x).norm, mesh, "dp")
    assert_close(compiled(x), unfused.epilogue(unfused.source(jax.device_get(x))))
