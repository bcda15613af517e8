"""One module for each repository, whose functions build its models from a checkout."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

DEVICES = 4
ROWS, CONTEXT = 8, 32
HIDDEN, MLP, VOCAB, LAYERS = 256, 1024, 512, 2


class Program(NamedTuple):
    """`step(weights, *inputs)` runs under `jax.set_mesh(mesh)`, and gives the result to compare."""

    step: Callable[..., tuple[Any, Any]]  # that result, and then whatever else a step keeps
    weights: Any
    inputs: tuple[Any, ...]
    mesh: jax.sharding.Mesh


def new_tokens() -> jax.Array:
    """One for each sequence. None is 0, which some models take for padding."""
    return jnp.arange(1, ROWS + 1, dtype=jnp.int32)[:, None]


def images() -> jax.Array:
    return jax.random.normal(jax.random.key(0), (2, 32, 32, 3))


def split_by_name(weights: Any, dimensions: Mapping[str, int]) -> tuple[Any, jax.sharding.Mesh]:
    """For a model with no sharding of its own: splits each weight whose path has a pattern."""
    mesh = jax.sharding.Mesh(jax.devices()[:DEVICES], ("tp",))

    def placed(path: Any, weight: jax.Array) -> jax.Array:
        spec: list[str | None] = [None] * weight.ndim
        for pattern, dimension in dimensions.items():
            if re.search(pattern, jax.tree_util.keystr(path)):
                spec[dimension] = "tp"
        return jax.device_put(weight, jax.NamedSharding(mesh, jax.P(*spec)))

    return jax.tree.map_with_path(placed, weights), mesh
