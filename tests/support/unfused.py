"""The operations as a model would spell them in plain JAX, and helpers to compare with them."""

import re

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jax_custom_ar as car

AXIS = "tp"
F32, BF16 = jnp.float32, jnp.bfloat16


def normal(seed, *shape, dtype=F32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def mesh_of(world=4):
    return Mesh(np.array(jax.devices()[:world]), (AXIS,))


def on_mesh(fn, world=4, check_vma=True):
    """`fn(own, *replicated)`, where `own` is a pytree of `[world, ...]` arrays."""

    @jax.shard_map(mesh=mesh_of(world), in_specs=(P(AXIS), P()), out_specs=P(), check_vma=check_vma)
    def mapped(own, replicated):
        return fn(jax.tree.map(lambda a: a[0], own), *replicated)

    return lambda own, *replicated: mapped(own, replicated)


def on_vmap(fn, world=4):
    """As `on_mesh`, with rank 0's results."""

    def mapped(own, *replicated):
        copies = jax.vmap(lambda x: fn(x, *replicated), axis_name=AXIS, axis_size=world)(own)
        return jax.tree.map(lambda copy: copy[0], copies)

    return mapped


def rms_norm(z, weight=None, eps=1e-6, weight_offset=0.0):
    wide = z.astype(F32)
    y = wide * lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + eps)
    return (y if weight is None else y * (weight_offset + weight)).astype(z.dtype)


def source(x):
    if isinstance(x, car.ExpertSum):
        count = len(x.outputs) if x.count is None else x.count
        total = jnp.einsum("em,emh->mh", x.weights[:count], x.outputs[:count], precision="highest")
    elif isinstance(x, car.ExpertGather):
        weights = (x.indices >= 0) & (x.indices < len(x.outputs))
        weights = weights.astype(F32) * (1 if x.weights is None else x.weights)
        total = (weights[..., None] * x.outputs[jnp.clip(x.indices, 0, len(x.outputs) - 1)]).sum(1)
    else:
        return x
    return total if x.shared is None else total + x.shared


def epilogue(s, residual=None, weight=None, bias=None, pre_weight=None, **options):
    options.pop("round_before_weight", None)
    s = s if bias is None else s + bias
    s = s if pre_weight is None else rms_norm(s, pre_weight, **options)
    z = s if residual is None else s + residual
    return car.NormOutput(rms_norm(z, weight, **options).astype(s.dtype), z)


def all_reduce_rms_norm(x, axis_name, shard_residual=False, strategy="auto", **options):
    s = lax.psum(source(x), axis_name)
    if not shard_residual:
        return epilogue(s, **options)
    out = epilogue(car.split_rows(s, axis_name), **options)
    return car.NormOutput(car.join_rows(out.norm, axis_name, len(s)), out.residual)


def assert_close(got, want, tolerance=2e-5):
    """The same pytree and types, with values within `tolerance` of each array's largest."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        label = jax.tree_util.keystr(path)
        assert (a.shape, a.dtype) == (b.shape, b.dtype), label
        a, b = np.asarray(a).astype(np.float64), np.asarray(b).astype(np.float64)
        bound = tolerance * np.abs(b).max()
        np.testing.assert_allclose(a, b, 0, bound, equal_nan=False, err_msg=label)


def run(fn, *args):
    """`jax.jit(fn)(*args)`, without the optimisations that take most of a small test's time."""
    return jax.jit(fn, compiler_options={"xla_backend_optimization_level": 0})(*args)


def cuda_text(fn, *args):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def cuda_calls(fn, *args):
    """The names of our calls and of XLA's collectives in the program for a GPU, sorted."""
    text = cuda_text(fn, *args)
    ours = re.findall(r'custom_call @jax_custom_ar\(.*?\bcall = "(\w+)\(', text)
    theirs = re.findall(r"stablehlo\.(all_reduce|all_gather|reduce_scatter)", text)
    return sorted(ours + [f"xla_{name}" for name in theirs])
