"""The Llama decoder as most people write it: whole arrays, for `jit` to split as they are sharded.

No sum over devices is written here. XLA's partitioner places one after each half of a layer.
"""

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from examples import blocks
from examples.blocks import Cache, Config, Params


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
