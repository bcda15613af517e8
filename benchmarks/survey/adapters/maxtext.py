"""AI-Hypercomputer/maxtext's decoders: automatic axes, and layers under `scan` and `remat`."""

import importlib
import os
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen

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
    text,
    training,
)
from benchmarks.survey.adapters._unused import do_without

# For the cloud, TPU kernels, data and tokenizers. MaxText imports them, and no pass calls them.
_UNUSED = (
    *("datasets", "drjax", "grain", "jetstream", "pathwaysutils", "sentencepiece", "sympy"),
    *("tensorboardX", "tensorflow", "tiktoken", "tokamax", "transformers"),
    *("maxtext.common.checkpointing", "maxtext.kernels.mhc", "maxtext.layers.engram"),
    "maxtext.integration.tunix",
)
_RUN = dict(run_name="survey", hardware="cpu", skip_jax_distributed_system=True, log_config=False)
_RUN |= dict(enable_checkpointing=False, attention="dot_product", weight_dtype="bfloat16")
_SIZES = dict(base_emb_dim=HIDDEN, base_mlp_dim=MLP, base_num_decoder_layers=LAYERS)
_SIZES |= dict(base_num_query_heads=8, base_num_kv_heads=4, head_dim=32, vocab_size=VOCAB)
_SIZES |= dict(per_device_batch_size=1, max_target_length=CONTEXT, max_prefill_predict_length=8)
_SIZES |= dict(ici_tensor_parallelism=DEVICES, ici_fsdp_parallelism=1)
# Llama 3.2 1B's depth, so that the embedding and the head have their true share of the bytes.
_LLAMA_LAYERS = 16
_DECODERS: dict[str, dict[str, Any]] = {
    "llama2": {},
    "gemma2": dict(use_post_attn_norm=True, use_post_ffw_norm=True, sliding_window_size=8),
    "qwen3": dict(use_qk_norm=True),
    "mixtral": dict(
        num_experts=4,
        num_experts_per_tok=2,
        base_moe_mlp_dim=MLP,
        megablox=False,
        sparse_matmul=False,
    ),
}


def _import(checkout: Path, *names: str) -> list[Any]:
    os.environ["DECOUPLE_GCLOUD"] = "TRUE"
    importlib.import_module("qwix")  # first, or it would take the mocks for installed packages
    do_without(*_UNUSED)
    sys.path.insert(0, str(checkout / "src"))
    return [importlib.import_module(f"maxtext.{name}") for name in names]


def _model(checkout: Path, decoder: str, **settings: Any) -> tuple[Any, Any, Any]:
    """The configuration, the model and its weights."""
    pyconfig, models, utils = _import(
        checkout, "configs.pyconfig", "models.models", "utils.maxtext_utils"
    )
    arguments = ["", str(checkout / "src/maxtext/configs/base.yml")]
    settings = _RUN | _SIZES | _DECODERS[decoder] | settings
    config = pyconfig.initialize(arguments, decoder_block=decoder, **settings)
    mesh = jax.sharding.Mesh(utils.create_device_mesh(config), config.mesh_axes)
    rules = config.logical_axis_rules
    tokens = np.ones((config.global_batch_size_to_train_on, config.max_target_length), np.int32)

    with jax.set_mesh(mesh), linen.logical_axis_rules(rules):
        model = models.transformer_as_linen(config, mesh, quant=None)
        keys = dict.fromkeys(("params", "dropout", "aqt"), jax.random.key(0))
        boxed = jax.jit(lambda: model.init(keys, tokens, tokens, enable_dropout=False))()
        shardings = linen.logical_to_mesh_sharding(linen.get_partition_spec(boxed), mesh, rules)
        return config, model, jax.device_put(linen.meta.unbox(boxed), shardings)


def forward(checkout: Path, decoder: str) -> Program:
    config, model, weights = _model(checkout, decoder)
    tokens = np.random.default_rng(0).integers(1, VOCAB, (DEVICES, CONTEXT), np.int32)
    positions = np.indices(tokens.shape, np.int32)[1]

    def step(weights: Any, tokens: jax.Array, positions: jax.Array) -> tuple[jax.Array, None]:
        with linen.logical_axis_rules(config.logical_axis_rules):
            return model.apply(weights, tokens, positions, enable_dropout=False), None

    return Program(step, weights, (tokens, positions), model.mesh)


def train(checkout: Path, decoder: str, axis: str = "tensor") -> Program:
    """The trainer's own loss, with FSDP beside `axis`. "tensor_sequence" also splits rows."""
    settings: dict[str, Any] = dict(weight_dtype="float32", max_target_length=LENGTH)
    settings |= dict(base_num_decoder_layers=_LLAMA_LAYERS)
    settings |= dict(per_device_batch_size=ROWS // DEVICES, ici_fsdp_parallelism=FSDP)
    settings |= {"ici_tensor_parallelism": 1, f"ici_{axis}_parallelism": TENSOR}
    config, model, weights = _model(checkout, decoder, **settings)
    trainer, sharding = _import(checkout, "trainers.pre_train.train", "utils.sharding")
    placed = sharding.get_input_data_sharding(config, model.mesh)
    tokens, targets = text(placed)
    positions = jax.device_put(np.indices(tokens.shape, np.int32)[1], placed)
    data = dict(inputs=tokens, targets=targets, inputs_position=positions)
    data |= dict.fromkeys(("inputs_segmentation", "targets_segmentation"), jnp.ones_like(tokens))

    def loss(weights: Any, data: dict[str, jax.Array]) -> jax.Array:
        with linen.logical_axis_rules(config.logical_axis_rules):
            return trainer.loss_fn(model, config, dict(data), jax.random.key(1), weights)[0]

    return training(loss, weights, (data,), model.mesh, axis)
