"""Models' sizes, and random weights, caches and tokens. A process makes only its own share."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jax_custom_ar as car
from examples import llama
from examples.blocks import Cache, Config, Params
from examples.ranks import SPLIT, WHOLE
from jax_custom_ar._measure.workloads import gaussian, xla_rms_norm

DTYPE = "bfloat16"
# From x, the residual and a weight: the norm and the new residual.
Norm = Callable[[Array, Array, Array], tuple[Array, Array]]

# By hidden size: Llama-3-8B's, Qwen3-32B's and Llama-3-70B's features and query heads.
_SIZES = {4096: (14336, 32), 5120: (25600, 64), 8192: (28672, 64)}


def config(hidden: int, layers: int) -> Config:
    """Any other size gets a small model. So that layers make up a step, the vocabulary is small."""
    if hidden in _SIZES:
        features, heads = _SIZES[hidden]
        return Config(1024, hidden, features, layers, heads, kv_heads=8, head_dim=128)
    return Config(32, hidden, 128, min(layers, 2), heads=8, kv_heads=8, head_dim=16)


def our_norm(x: Array, residual: Array, weight: Array) -> tuple[Array, Array]:
    out = car.rms_norm(x, residual=residual, weight=weight)
    assert out.norm is not None
    return out.norm, out.residual


def xla_norm(x: Array, residual: Array, weight: Array) -> tuple[Array, Array]:
    total = x + residual
    return xla_rms_norm(total, weight, x.dtype), total


def put(array: np.ndarray, mesh: Mesh, spec: PartitionSpec) -> Array:
    # Between processes, `device_put` would run a collective to compare the values.
    sharding = NamedSharding(mesh, spec)
    return jax.make_array_from_callback(array.shape, sharding, lambda i: np.array(array[i]))


def _normal(shape: tuple[int, ...], seed: Array, scale: Array) -> Array:
    return (scale * jax.random.normal(jax.random.key(seed), shape)).astype(DTYPE)


@functools.lru_cache(maxsize=1)
def params(config: Config, mesh: Mesh) -> Params:
    """Matrices are drawn on the devices, by one program for each shape."""
    seeds = itertools.count()

    @functools.cache
    def drawer(shape: tuple[int, ...], spec: PartitionSpec) -> Any:
        return jax.jit(functools.partial(_normal, shape), out_shardings=NamedSharding(mesh, spec))

    def draw(like: jax.ShapeDtypeStruct) -> Array:
        seed = next(seeds)
        if like.ndim == 1:
            weight = np.random.default_rng(seed).uniform(0.5, 1.5, like.shape)
            return put(weight.astype(jnp.dtype(DTYPE)), mesh, WHOLE)
        spec = WHOLE if like is shapes.embedding else SPLIT
        return drawer(like.shape, spec)(np.uint32(seed), np.float32(config.hidden**-0.5))

    shapes = jax.eval_shape(lambda: llama.random_params(config, jax.random.key(0), DTYPE))
    return jax.tree.map(draw, shapes)


def stacked_params(config: Config, mesh: Mesh) -> Params:
    """A new copy, whose one layer has them all along a first dimension, for a scan."""

    def stack(found: Params) -> Params:
        layer = jax.tree.map(lambda *each: jnp.stack(each), *found.layers)
        return jax.tree.map(jnp.copy, found._replace(layers=(layer,)))

    def sharding(like: Any) -> NamedSharding:
        return NamedSharding(mesh, PartitionSpec(None, *SPLIT) if like.ndim == 3 else WHOLE)

    found = params(config, mesh)
    return jax.jit(stack, out_shardings=jax.tree.map(sharding, jax.eval_shape(stack, found)))(found)


def cache(config: Config, mesh: Mesh, rows: int, context: int) -> Cache:
    shape = (config.kv_heads, rows, context, config.head_dim)
    keys, values = (gaussian(shape, DTYPE, seed) for seed in (1, 2))
    return tuple((put(keys, mesh, SPLIT), put(values, mesh, SPLIT)) for _ in range(config.layers))


def tokens(config: Config, mesh: Mesh, shape: tuple[int, ...]) -> Array:
    drawn = np.random.default_rng(0).integers(config.vocab, size=shape, dtype=np.int32)
    return put(drawn, mesh, WHOLE)
