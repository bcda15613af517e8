"""The Llama decoder as most people write it: whole arrays, for `jit` to split as they are sharded.

No sum over devices is written here. XLA's partitioner places one after each half of a layer.
"""

import jax
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from examples import blocks
from examples.blocks import Cache, Config, Layer, Params


def forward(
    config: Config,
    params: Params,
    tokens: Array,
    cache: Cache | None = None,
    position: ArrayLike = 0,
) -> tuple[Array, Cache | None]:
    """The pass over `tokens` [batch, n], the first of which is at `position`.

    Returns float32 logits [batch, n, vocab] and the updated cache, which must be at least
    `position + n` long. Without a cache the tokens attend only to one another, as in training.
    """
    # On explicit axes, a matmul over a split dimension must say how its result is sharded.
    mesh = jax.typeof(params.embedding).sharding.mesh
    whole = NamedSharding(mesh, PartitionSpec()) if mesh.explicit_axes else None

    x = params.embedding[tokens]
    updated = []
    for i, layer in enumerate(params.layers):
        past = None if cache is None else cache[i]
        normed = blocks.rms_norm(x, layer.attention_norm, config.eps)
        attended, seen = blocks.attention(config, layer, normed, past, position, whole)
        x = x + attended
        x = x + blocks.mlp(layer, blocks.rms_norm(x, layer.mlp_norm, config.eps), whole)
        updated.append(seen)
    logits = blocks.logits(params, blocks.rms_norm(x, params.final_norm, config.eps))
    return logits, None if cache is None else tuple(updated)


def training_forward(
    config: Config, between: NamedSharding, params: Params, tokens: Array
) -> Array:
    """The logits, by a scan of checkpointed layers on automatic axes.

    `params.layers` has one entry, whose arrays are stacked. `between` is the sharding of the
    residual [batch, n, hidden]; splitting its `n` is sequence parallelism.
    """

    def whole(x: Array) -> Array:
        return lax.with_sharding_constraint(x, NamedSharding(between.mesh, PartitionSpec()))

    def norm(x: Array, weight: Array) -> Array:
        return whole(blocks.rms_norm(x, weight, config.eps))

    def add(x: Array, branch: Array) -> Array:
        return lax.with_sharding_constraint(x + branch, between)

    @jax.checkpoint
    def block(x: Array, layer: Layer) -> tuple[Array, None]:
        x = add(x, blocks.attention(config, layer, norm(x, layer.attention_norm), None, 0)[0])
        return add(x, blocks.mlp(layer, norm(x, layer.mlp_norm))), None

    (stacked,) = params.layers
    # With the look-up or the logits split, the ranks would sum the whole embedding's gradient.
    x = lax.with_sharding_constraint(whole(params.embedding[tokens]), between)
    x, _ = lax.scan(block, x, stacked)
    return whole(blocks.logits(params, norm(x, params.final_norm)))
