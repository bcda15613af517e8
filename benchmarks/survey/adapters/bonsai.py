"""A decode step of jax-ml/bonsai's Qwen3, under its own rules, which split the hidden axis."""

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
    HIDDEN,
    LAYERS,
    MLP,
    ROWS,
    VOCAB,
    Program,
    new_tokens,
)


def qwen3(checkout: Path) -> Program:
    # The file stands alone, and its package would import every other model's dependencies.
    sys.path.insert(0, str(checkout / "bonsai/models/qwen3"))
    modeling = importlib.import_module("modeling")
    config = modeling.ModelConfig(
        num_layers=LAYERS,
        vocab_size=VOCAB,
        emb_dim=HIDDEN,
        mlp_dim=MLP,
        num_heads=8,
        num_kv_heads=4,
        head_dim=32,
        norm_eps=1e-6,
        tie_word_embeddings=False,
        rope_theta=10_000,
        local_rope_theta=10_000,
        rope_scaling_factor=1,
        shd_cfg=modeling.ShardConfig.default(use_fsdp=False, use_tp=True),
    )
    mesh = jax.make_mesh((1, DEVICES), ("fsdp", "tp"))
    with jax.set_mesh(mesh):
        model = modeling.Qwen3(config, rngs=nnx.Rngs(0))
        model = jax.tree.map(lambda weight: weight.astype(jnp.bfloat16), model)
        cache = modeling.init_cache(config, ROWS, 1, CONTEXT - 1)

    def step(model: Any, tokens: jax.Array, cache: Any) -> Any:
        return modeling.forward(model, cache, tokens, 0)

    return Program(step, model, (new_tokens(), cache), mesh)
