"""One module for each repository, whose functions build its models from a checkout."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

DEVICES = 4
ROWS, CONTEXT = 8, 32
# In a training step this divides the number of tokens, and so the size of every activation. It
# divides the size of no weight, which is how the survey tells them apart.
TOKEN_FACTOR = 7
# With few tokens the partitioner would move weights in place of activations.
LENGTH, FSDP, TENSOR = 16 * TOKEN_FACTOR, 2, 2
HIDDEN, MLP, VOCAB, LAYERS = 256, 1024, 512, 2


class Program(NamedTuple):
    """`step(weights, *inputs)` runs under `jax.set_mesh(mesh)`, and gives the result to compare."""

    step: Callable[..., tuple[Any, Any]]  # that result, and then whatever else a step keeps
    weights: Any
    inputs: tuple[Any, ...]
    mesh: jax.sharding.Mesh
    tensor_axis: str = ""  # only a training step has it


def training(
    loss: Callable[..., jax.Array],
    weights: Any,
    inputs: tuple[Any, ...],
    mesh: jax.sharding.Mesh,
    tensor_axis: str,
) -> Program:
    """A step of gradient descent on `loss(weights, *inputs)`. Its result is (loss, gradients)."""

    def step(weights: Any, *inputs: Any) -> tuple[Any, Any]:
        value, gradients = jax.value_and_grad(loss)(weights, *inputs)
        return (value, gradients), jax.tree.map(lambda w, g: w - 0.01 * g, weights, gradients)

    return Program(step, weights, inputs, mesh, tensor_axis)


def text(sharding: jax.sharding.Sharding) -> tuple[jax.Array, jax.Array]:
    """A training step's tokens, and the token after each."""
    tokens = np.random.default_rng(0).integers(1, VOCAB, (ROWS, LENGTH + 1), np.int32)
    return jax.device_put((tokens[:, :-1], tokens[:, 1:]), sharding)


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    wanted = jax.nn.one_hot(labels, logits.shape[-1])
    return -jnp.sum(wanted * jax.nn.log_softmax(logits.astype(jnp.float32)), axis=-1).mean()


def new_tokens() -> jax.Array:
    """One for each sequence. None is 0, which some models take for padding."""
    return jnp.arange(1, ROWS + 1, dtype=jnp.int32)[:, None]


def images(count: int = 2) -> jax.Array:
    return jax.random.normal(jax.random.key(0), (count, 32, 32, 3))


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
