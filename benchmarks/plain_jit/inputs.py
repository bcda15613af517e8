"""Random weights, caches and tokens. Each process makes only its own device's share."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from examples import llama
from examples.blocks import Cache, Config, Params
from examples.ranks import SPLIT, WHOLE
from jax_custom_ar._measure.workloads import gaussian

DTYPE = "bfloat16"


def _put(array: np.ndarray, mesh: Mesh, spec: PartitionSpec) -> Array:
    # Between processes, `device_put` would run a collective to compare the values.
    sharding = NamedSharding(mesh, spec)
    return jax.make_array_from_callback(array.shape, sharding, lambda i: np.array(array[i]))


def _normal(shape: tuple[int, ...], seed: Array, scale: Array) -> Array:
    return (scale * jax.random.normal(jax.random.key(seed), shape)).astype(DTYPE)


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
            return _put(weight.astype(jnp.dtype(DTYPE)), mesh, WHOLE)
        spec = WHOLE if like is shapes.embedding else SPLIT
        return drawer(like.shape, spec)(np.uint32(seed), np.float32(config.hidden**-0.5))

    shapes = jax.eval_shape(lambda: llama.random_params(config, jax.random.key(0), DTYPE))
    return jax.tree.map(draw, shapes)


def cache(config: Config, mesh: Mesh, rows: int, context: int) -> Cache:
    shape = (config.kv_heads, rows, context, config.head_dim)
    keys, values = (gaussian(shape, DTYPE, seed) for seed in (1, 2))
    return tuple((_put(keys, mesh, SPLIT), _put(values, mesh, SPLIT)) for _ in range(config.layers))


def tokens(config: Config, mesh: Mesh, shape: tuple[int, ...]) -> Array:
    drawn = np.random.default_rng(0).integers(config.vocab, size=shape, dtype=np.int32)
    return _put(drawn, mesh, WHOLE)
