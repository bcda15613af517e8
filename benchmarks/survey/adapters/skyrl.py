"""NovaSky-AI/SkyRL's Qwen3: a residual with an axis of streams, and a LoRA adapter for each row."""

import importlib
import sys
from pathlib import Path
from typing import Any
from unittest import mock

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
    text,
    training,
)
from benchmarks.survey.adapters._unused import do_without

_SIZES = dict(hidden_size=HIDDEN, intermediate_size=MLP, num_hidden_layers=LAYERS, vocab_size=VOCAB)
_SIZES |= dict(num_attention_heads=8, num_key_value_heads=4, head_dim=32, max_lora_rank=8)
_OPTIONS: dict[str, Any] = dict(rms_norm_eps=1e-6, rope_parameters={"rope_theta": 1e6})
_OPTIONS |= dict(tie_word_embeddings=True, num_experts=None, output_hidden_states=False)
_OPTIONS |= dict(shard_attention_heads=True, gradient_checkpointing=False, mhc_expansion_rate=1)
_OPTIONS |= dict(loss_chunk_size=0)


def _model(
    checkout: Path, adapters: int, grid: tuple[int, int, int], **options: Any
) -> tuple[Any, jax.sharding.Mesh]:
    own = ("_compat", "tinker", "tx.utils.models", "tx.models.configs")
    do_without("tokenizers", "transformers", *(f"skyrl.{name}" for name in own))
    sys.path.insert(0, str(checkout))
    modeling = importlib.import_module("skyrl.tx.models.qwen3")
    config = mock.Mock(max_lora_adapters=adapters, **_SIZES, **_OPTIONS | options)
    automatic = (jax.sharding.AxisType.Auto,) * 3
    mesh = jax.make_mesh(grid, ("fsdp", "ep", "tp"), automatic)
    with jax.set_mesh(mesh):
        return modeling.Qwen3ForCausalLM(config, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)), mesh


def qwen3(checkout: Path, adapters: int) -> Program:
    model, mesh = _model(checkout, adapters, (1, 1, DEVICES))
    graph, state = nnx.split(model)

    def step(state: Any, tokens: jax.Array) -> tuple[jax.Array, None]:
        chosen = jnp.arange(ROWS) % adapters if adapters else None
        inputs = dict(attention_mask=jnp.ones_like(tokens), adapter_indices=chosen)
        return nnx.merge(graph, state)(tokens, is_training=True, **inputs).last_hidden_state, None

    return Program(step, state, (jnp.arange(ROWS * CONTEXT).reshape(ROWS, CONTEXT),), mesh)


def train(checkout: Path, adapters: int, fsdp: int = 1) -> Program:
    """Checkpointed layers. As in SkyRL's trainer, only the adapters learn."""
    model, mesh = _model(
        checkout, adapters, (fsdp, 1, DEVICES // fsdp), gradient_checkpointing=True
    )
    graph, state = nnx.split(model)
    lora, frozen = nnx.split_state(state, model.is_lora_param, ...)

    def loss(lora: Any, frozen: Any, tokens: jax.Array, targets: jax.Array) -> jax.Array:
        model, chosen = nnx.merge(graph, lora, frozen), jnp.arange(ROWS) % adapters
        inputs = dict(attention_mask=jnp.ones_like(tokens), adapter_indices=chosen)
        hidden = model(tokens, is_training=True, **inputs).last_hidden_state
        return -model.compute_logprobs(hidden, targets, chosen).astype(jnp.float32).mean()

    tokens, targets = text(jax.NamedSharding(mesh, jax.P("fsdp")))
    return training(loss, lora, (frozen, tokens, targets), mesh, "tp")
