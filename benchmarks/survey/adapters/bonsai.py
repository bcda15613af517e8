"""jax-ml/bonsai's Qwen3, whose own rules split the hidden axis, and DINOv3, with LayerScale."""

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
    images,
    new_tokens,
    split_by_name,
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


def dinov3(checkout: Path) -> Program:
    sys.path.insert(0, str(checkout / "bonsai/models/dinov3"))
    modeling = importlib.import_module("modeling")
    sizes = dict(hidden_size=HIDDEN, intermediate_size=MLP, num_hidden_layers=LAYERS)
    config = modeling.ModelConfig((8, 8), num_attention_heads=8, image_size=32, **sizes)
    model = modeling.Dinov3ViTModel(config, rngs=nnx.Rngs(0))
    model, mesh = split_by_name(model, {r"\b([qkv]|up)_proj": -1, r"\b(o|down)_proj.*kernel": 0})

    def step(model: Any, pixels: jax.Array) -> tuple[jax.Array, None]:
        return model(pixels)["last_hidden_state"], None

    return Program(step, model, (images().transpose(0, 3, 1, 2),), mesh)
