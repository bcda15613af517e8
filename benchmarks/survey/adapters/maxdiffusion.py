"""AI-Hypercomputer/maxdiffusion's Flux: adaLN-Zero, and scans of two kinds of block."""

import importlib
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import yaml
from flax import linen

from benchmarks.survey.adapters import CONTEXT, DEVICES, LAYERS, Program
from benchmarks.survey.adapters._unused import do_without

_IMAGES, _WORDS, _WIDTH = 2, 8, 64
_SIZES = dict(
    num_layers=LAYERS, num_single_layers=LAYERS, num_attention_heads=8, in_channels=_WIDTH
)
_SIZES |= dict(attention_head_dim=32, joint_attention_dim=_WIDTH, pooled_projection_dim=_WIDTH)


def flux(checkout: Path) -> Program:
    do_without(
        "aqt",
        "huggingface_hub",
        "requests",
        "safetensors",
        "tokamax",
        "maxdiffusion.models.modeling_flax_pytorch_utils",
        "chex",
        "maxdiffusion.kernels",
        "maxdiffusion.max_utils",
    )
    sys.path.insert(0, str(checkout / "src"))
    # The import writes a file into the hub's cache.
    with tempfile.TemporaryDirectory() as cache:
        vars(importlib.import_module("huggingface_hub.constants"))["HUGGINGFACE_HUB_CACHE"] = cache
        modeling = importlib.import_module(
            "maxdiffusion.models.flux.transformers.transformer_flux_flax"
        )
    settings = yaml.safe_load((checkout / "src/maxdiffusion/configs/base_flux_dev.yml").read_text())
    rules = settings["logical_axis_rules"]
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (1, 1, 1, DEVICES)), settings["mesh_axes"])
    types = dict(dtype=jnp.bfloat16, weights_dtype=jnp.bfloat16)
    model = modeling.FluxTransformer2DModel(
        mesh=mesh, axes_dims_rope=(8, 12, 12), **types, **_SIZES
    )
    rng = np.random.default_rng(0)
    shapes: tuple[tuple[int, ...], ...]
    shapes = (_IMAGES, CONTEXT, _WIDTH), (_IMAGES, _WORDS, _WIDTH), (_IMAGES, _WIDTH), (_IMAGES,)
    shapes += (CONTEXT, 3), (_WORDS, 3), (_IMAGES,)
    inputs = tuple(jnp.asarray(rng.random(shape), jnp.bfloat16) for shape in shapes)

    with jax.set_mesh(mesh), linen.logical_axis_rules(rules):
        boxed = jax.jit(model.init)(jax.random.key(0), *inputs)
        shardings = linen.logical_to_mesh_sharding(linen.get_partition_spec(boxed), mesh, rules)
        weights = jax.device_put(linen.meta.unbox(boxed), shardings)

    def step(weights: Any, *inputs: jax.Array) -> tuple[jax.Array, None]:
        with linen.logical_axis_rules(rules):
            return model.apply(weights, *inputs).sample, None

    return Program(step, weights, inputs, mesh)
