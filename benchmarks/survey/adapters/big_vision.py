"""google-research/big_vision's ViT, with dropout. It has no rules for tensor parallelism."""

import importlib
import sys
from pathlib import Path
from typing import Any

import jax

from benchmarks.survey.adapters import HIDDEN, LAYERS, MLP, VOCAB, Program, images, split_by_name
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
