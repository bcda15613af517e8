"""google/flax's Gemma example: sandwich norms, explicit axes and layers that are unrolled."""

import importlib
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from benchmarks.survey.adapters import (
    CONTEXT,
    DEVICES,
    FSDP,
    HIDDEN,
    LAYERS,
    LENGTH,
    MLP,
    ROWS,
    TENSOR,
    VOCAB,
    Program,
    cross_entropy,
    new_tokens,
    text,
    training,
)


def _model(checkout: Path, mesh: jax.sharding.Mesh, sampling: bool) -> Any:
    sys.path.insert(0, str(checkout / "examples/gemma"))
    transformer, configs = map(importlib.import_module, ("transformer", "transformer_cfg"))
    config = configs.TransformerConfig(
        num_layers=LAYERS,
        num_embed=VOCAB,
        embed_dim=HIDDEN,
        hidden_dim=MLP,
        num_heads=4,
        num_kv_heads=4,
        head_dim=32,
        attention_types=(configs.AttentionType.GLOBAL,) * LAYERS,
        use_qk_norm=True,
        use_post_attn_norm=True,
        use_post_ffw_norm=True,
        final_logit_softcap=None,
        dtype=jnp.bfloat16,
        weight_dtype=jnp.bfloat16,
        shd_config=configs.ShardingConfig.fsdp_tp_sharding(is_sampling=sampling),
    )
    with jax.set_mesh(mesh):
        return transformer.Transformer(config, rngs=nnx.Rngs(0))


def gemma(checkout: Path) -> Program:
    """A decode step."""

    def by_head(entry: jax.Array) -> jax.Array:
        return jax.reshard(entry, jax.P(None, None, "tp")) if entry.ndim == 4 else entry

    mesh = jax.make_mesh((1, DEVICES), ("fsdp", "tp"))
    model = _model(checkout, mesh, sampling=True)
    with jax.set_mesh(mesh):
        cache = jax.tree.map(by_head, model.init_cache(CONTEXT, ROWS, jnp.bfloat16))

    def step(model: Any, tokens: jax.Array, cache: Any) -> Any:
        return model(tokens, jnp.zeros_like(tokens), cache, jnp.ones((ROWS, 1, CONTEXT), bool))

    return Program(step, model, (new_tokens(), cache), mesh)


def train(checkout: Path) -> Program:
    mesh = jax.make_mesh((FSDP, TENSOR), ("fsdp", "tp"))
    model = _model(checkout, mesh, sampling=False)

    def loss(model: Any, tokens: jax.Array, targets: jax.Array) -> jax.Array:
        positions = jnp.zeros_like(tokens) + jnp.arange(LENGTH)
        causal = positions[:, :, None] >= positions[:, None]
        return cross_entropy(model(tokens, positions, None, causal)[0], targets)

    return training(loss, model, text(jax.NamedSharding(mesh, jax.P("fsdp"))), mesh, "tp")
