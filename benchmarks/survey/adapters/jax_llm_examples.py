"""Decode steps of jax-ml/jax-llm-examples, whose models share one interface."""

import importlib
import inspect
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType

from benchmarks.survey.adapters import (
    CONTEXT,
    HIDDEN,
    LAYERS,
    MLP,
    ROWS,
    VOCAB,
    Program,
    new_tokens,
)

_SIZES = dict(embed=HIDDEN, num_layers=LAYERS, vocab_size=VOCAB, max_seq_len=CONTEXT, causal=True)
_HEADS = dict(q_heads=8, kv_heads=4, head_dim=32)
_EXPERTS = dict(moe_ffw_size=128, moe_experts_per_tok=2, moe_num_experts=8)


def _decode(
    folder: Path,
    grid: tuple[int, int, int] = (1, 2, 2),
    axes: AxisType = AxisType.Explicit,
    **settings: Any,
) -> Program:
    sys.path.insert(0, str(folder))
    model = importlib.import_module(f"{folder.name.removesuffix('_jax')}_jax.model")
    mesh = jax.make_mesh(grid, ("x", "y", "z"), axis_types=(axes,) * 3)
    config = model.Config(mesh=mesh, **_SIZES | settings)
    # Some caches take their length from the configuration.
    takes_length = len(inspect.signature(model.KVCache.abstract).parameters) > 2
    with jax.set_mesh(mesh):
        weights = model.Weights.init(jax.random.key(0), config)
        cache = model.KVCache.init(jax.random.key(1), config, ROWS, *[CONTEXT] * takes_length)

    def step(weights: Any, tokens: jax.Array, cache: Any) -> Any:
        return model.forward(tokens, jnp.ones_like(tokens), weights, config, cache)

    return Program(step, weights, (new_tokens(), cache), mesh)


def llama3(checkout: Path, int8: bool = False) -> Program:
    kernels = dict(use_prefill_attn_kernel=False, use_decode_attn_kernel=False)
    settings: dict[str, Any] = _HEADS | kernels
    return _decode(checkout / "llama3", (1, 4, 1), ffw_size=MLP, quant_layer=int8, **settings)


def gpt_oss(checkout: Path) -> Program:
    # The model has `head_dim` attention sinks, and needs one for each head.
    settings: dict[str, Any] = _HEADS | _EXPERTS | dict(head_dim=_HEADS["q_heads"])
    kinds = ["sliding_attention", "full_attention"]
    return _decode(
        checkout / "gpt_oss", sliding_window_size=8, sliding_attention_map=kinds, **settings
    )


def latent_attention(checkout: Path, folder: str) -> Program:
    """DeepSeek R1 or Kimi K2: a dense layer, and then routed and shared experts."""
    settings: dict[str, Any] = dict(num_heads=8, q_lora_rank=64, kv_lora_rank=32, v_head_dim=32)
    settings |= dict(qk_nope_head_dim=32, qk_rope_head_dim=16, ffw_size=MLP, first_k_dense=1)
    settings |= dict(moe_ffw_size=128, n_routed_experts=16, num_experts_per_tok=2)
    settings |= dict(n_group=4, topk_group=2, use_decode_ragged_dot_kernel=False)
    return _decode(checkout / folder, axes=AxisType.Auto, **settings)


def qwen3(checkout: Path) -> Program:
    settings: dict[str, Any] = _HEADS | _EXPERTS
    return _decode(checkout / "qwen3", mlp_ffw_size=MLP, mlp_layer_idxs=[0], **settings)


def llama4(checkout: Path) -> Program:
    settings: dict[str, Any] = _HEADS | _EXPERTS | dict(mlp_ffw_size=MLP, moe_layer_interval=2)
    settings |= dict(nope_layer_interval=2, use_qk_norm=True, attn_chunk_size=16)
    return _decode(checkout / "llama4", **settings)


def gemma4(checkout: Path) -> Program:
    """The dense model."""
    settings: dict[str, Any] = dict(q_heads=8, local_kv_heads=4, local_head_dim=32)
    settings |= dict(global_kv_heads=4, global_head_dim=32, global_k_eq_v=False)
    settings |= dict(attention_types=("local_attention", "global_attention"))
    settings |= dict(sliding_window_size=8, local_rope_proportion=1.0, global_rope_proportion=0.25)
    settings |= dict.fromkeys(_EXPERTS, 0)
    return _decode(checkout / "gemma4", mlp_ffw_size=MLP, **settings)


def nemotron3(checkout: Path) -> Program:
    """A Mamba layer, an attention layer and a layer of experts."""
    settings: dict[str, Any] = _HEADS | _EXPERTS | dict(layer_pattern="M*E", num_layers=3)
    settings |= dict(moe_shared_ffw_size=256, moe_router_n_groups=1, moe_router_topk_groups=1)
    settings |= dict(moe_routed_scaling_factor=2.5, ep_strategy="decode")
    settings |= dict(q_heads=16)  # it splits the query heads of each KV head
    settings |= dict(mamba_num_heads=8, mamba_head_dim=32, mamba_intermediate_size=256)
    settings |= dict(mamba_conv_dim=4, mamba_conv_kernel_size=4, mamba_n_groups=4)
    settings |= dict(mamba_ssm_state_size=16, mamba_chunk_size=8)
    return _decode(checkout / "nemotron3", **settings)
