"""One module for each repository, whose functions build its models from a checkout."""

from collections.abc import Callable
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
