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

    # XLA cannot split a custom call, so on a GPU there is one only on a device's own rows.
    calls = re.findall(r"@jax_custom_ar.* : \(tensor<(\w+)>", cuda_text(local, *args))
    assert calls == ([] if mesh.auto_axes else [f"{B // 2}x{S // 2}x{H}xf32"])


def test_rms_norm_on_explicit_axes_gathers_columns_and_differentiates():
    def grads(fn):
        return jax.jit(jax.grad(lambda x, w: jnp.sin(fn(x, weight=w).norm).sum(), (0, 1)))

    with jax.set_mesh(mesh := mesh_of("explicit")):
        got = grads(car.rms_norm)(put(mesh, RESIDUAL, "dp", None, "tp"), put(mesh, WEIGHT, "tp"))
    assert_close(got, grads(unfused.epilogue)(RESIDUAL, WEIGHT), 1e-4)


@pytest.mark.filterwarnings("ignore::jax_custom_ar.FallbackWarning")
def test_a_vmap_over_an_explicit_axis_runs_as_plain_jax():
    def one(a, w):
        return car.rms_norm(car.row_parallel(a, w, "tp", strategy="xla").residual).norm

    fn, args = jax.vmap(one, (0, None)), arguments(mesh_of("explicit"))[:2]
    compiled = jax.jit(fn).lower(*args).compile()
    assert cuda_calls(fn, *args) == ["xla_all_reduce"]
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
