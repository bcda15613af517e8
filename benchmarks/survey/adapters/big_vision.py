"""google-research/big_vision's ViT, with dropout. It has no rules for tensor parallelism."""

import importlib
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.survey.adapters import (
    HIDDEN,
    LAYERS,
    MLP,
    TOKEN_FACTOR,
    VOCAB,
    Program,
    cross_entropy,
    images,
    split_by_name,
    training,
)
from benchmarks.survey.adapters._unused import do_without

# Dimensions count from the last, since a scan adds one in front.
_SPLIT = {
    r"(query|key|value).*(kernel|bias)": -2,
    r"'out'.*kernel": -3,
    r"Dense_0.*(kernel|bias)": -1,
    r"Dense_1.*kernel": -2,
}


def vit(checkout: Path, scan: bool) -> Program:
    do_without("big_vision.utils", "big_vision.models.common")
    sys.path.insert(0, str(checkout))
    sizes = dict(width=HIDDEN, depth=LAYERS, mlp_dim=MLP, num_heads=8, patch_size=(8, 8))
    options = dict(dropout=0.1, head_zeroinit=False, scan=scan, dtype_mm="bfloat16")
    model = importlib.import_module("big_vision.models.vit").Model(VOCAB, **sizes, **options)
    weights, mesh = split_by_name(model.init(jax.random.key(0), images()), _SPLIT)

    def step(weights: Any, pixels: jax.Array) -> tuple[jax.Array, None]:
        logits, _ = model.apply(weights, pixels, train=True, rngs={"dropout": jax.random.key(1)})
        return logits, None

    return Program(step, weights, (images(),), mesh)


def train(checkout: Path) -> Program:
    """A scan of checkpointed layers, whose dropout must draw the same masks under `fuse`."""
    forward = vit(checkout, scan=True)

    def loss(weights: Any, pixels: jax.Array) -> jax.Array:
        # A key's bias has no effect, so its gradient is only rounding, and cannot be compared.
        weights = jax.tree.map_with_path(_freeze_key_bias, weights)
        return cross_entropy(forward.step(weights, pixels)[0], jnp.arange(len(pixels)))

    return training(loss, forward.weights, (images(TOKEN_FACTOR),), forward.mesh, "tp")


def _freeze_key_bias(path: Any, weight: jax.Array) -> jax.Array:
    frozen = jax.tree_util.keystr(path).endswith("['key']['bias']")
    return jax.lax.stop_gradient(weight) if frozen else weight
