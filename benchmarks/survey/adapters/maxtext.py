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

from benchmarks.survey.adapters import CONTEXT, DEVICES, HIDDEN, LAYERS, MLP, VOCAB, Program
from benchmarks.survey.adapters._unused import do_without

# For the cloud, TPU kernels, data and tokenizers. MaxText imports them, and no pass calls them.
_UNUSED = (
    *("datasets", "drjax", "grain", "jetstream", "pathwaysutils", "sentencepiece", "sympy"),
    *("tensorboardX", "tensorflow", "tiktoken", "tokamax", "transformers"),
    *("maxtext.common.checkpointing", "maxtext.kernels.mhc", "maxtext.layers.engram"),
)
_RUN = dict(run_name="survey", hardware="cpu", skip_jax_distributed_system=True, log_config=False)
_RUN |= dict(enable_checkpointing=False, attention="dot_product", weight_dtype="bfloat16")
_SIZES = dict(base_emb_dim=HIDDEN, base_mlp_dim=MLP, base_num_decoder_layers=LAYERS)
_SIZES |= dict(base_num_query_heads=8, base_num_kv_heads=4, head_dim=32, vocab_size=VOCAB)
_SIZES |= dict(per_device_batch_size=1, max_target_length=CONTEXT, max_prefill_predict_length=8)
_SIZES |= dict(ici_tensor_parallelism=DEVICES, ici_fsdp_parallelism=1)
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


def forward(checkout: Path, decoder: str) -> Program:
    pyconfig, models, utils = _import(
        checkout, "configs.pyconfig", "models.models", "utils.maxtext_utils"
    )
    arguments = ["", str(checkout / "src/maxtext/configs/base.yml")]
    settings = _RUN | _SIZES | _DECODERS[decoder]
    config = pyconfig.initialize(arguments, decoder_block=decoder, **settings)
    mesh = jax.sharding.Mesh(utils.create_device_mesh(config), config.mesh_axes)
    rules = config.logical_axis_rules
    tokens = np.random.default_rng(0).integers(1, VOCAB, (DEVICES, CONTEXT), np.int32)
    positions = np.indices(tokens.shape, np.int32)[1]

    with jax.set_mesh(mesh), linen.logical_axis_rules(rules):
        model = models.transformer_as_linen(config, mesh, quant=None)
        keys = dict.fromkeys(("params", "dropout", "aqt"), jax.random.key(0))
        boxed = jax.jit(lambda: model.init(keys, tokens, positions, enable_dropout=False))()
        shardings = linen.logical_to_mesh_sharding(linen.get_partition_spec(boxed), mesh, rules)
        weights = jax.device_put(linen.meta.unbox(boxed), shardings)

    def step(weights: Any, tokens: jax.Array, positions: jax.Array) -> tuple[jax.Array, None]:
        with linen.logical_axis_rules(rules):
            return model.apply(weights, tokens, positions, enable_dropout=False), None

    return Program(step, weights, (tokens, positions), mesh)


def gradient(checkout: Path, decoder: str) -> Program:
    """The gradient of the next token's cross-entropy, which stands in for the logits."""
    program = forward(checkout, decoder)

    def loss(weights: Any, tokens: jax.Array, positions: jax.Array) -> jax.Array:
        logits, _ = program.step(weights, tokens, positions)
        wanted = jax.nn.one_hot(tokens[:, 1:], VOCAB)
        return -jnp.sum(wanted * jax.nn.log_softmax(logits[:, :-1]), axis=-1).mean()

    def step(weights: Any, *inputs: jax.Array) -> tuple[Any, jax.Array]:
        value, gradients = jax.value_and_grad(loss)(weights, *inputs)
        return gradients, value

    return program._replace(step=step)
