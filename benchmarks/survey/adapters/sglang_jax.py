"""sgl-project/sglang-jax's linear and norm layers, joined here into MLP blocks."""

import importlib
import sys
import types
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

from benchmarks.survey.adapters import DEVICES, HIDDEN, LAYERS, MLP, ROWS, Program


def layers(checkout: Path, fp8: bool = False) -> Program:
    sys.path.insert(0, str(checkout / "python"))
    # These two would import the server and transformers, which the layers do not use.
    utils = sys.modules["sgl_jax.srt.utils"] = types.ModuleType("sgl_jax.srt.utils")
    utils.__path__ = [str(checkout / "python/sgl_jax/srt/utils")]
    sys.modules["sgl_jax.srt.configs.model_config"] = mock.MagicMock()
    linear = importlib.import_module("sgl_jax.srt.layers.linear")
    layernorm = importlib.import_module("sgl_jax.srt.layers.layernorm")
    mesh = jax.make_mesh((1, DEVICES), ("data", "tensor"))

    def dense(inputs: int, outputs: int, *axes: str | None) -> Any:
        layer = linear.LinearBase(inputs, outputs, mesh=mesh, use_bias=False, kernel_axes=axes)
        dtypes = dict.fromkeys(("weight_dtype", "activation_dtype"), jnp.float8_e4m3fn)
        return linear.QuantizedLinear.from_linear(layer, **dtypes) if fp8 else layer

    def block() -> tuple[Any, ...]:
        norm = layernorm.RMSNorm(HIDDEN, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16)
        return dense(HIDDEN, MLP, None, "tensor"), dense(MLP, HIDDEN, "tensor", None), norm

    def step(blocks: Any, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        residual = x
        for up, down, norm in blocks:
            residual += down(jax.nn.silu(up(x)[0]))[0]
            x = norm(residual)
        return x, residual

    with jax.set_mesh(mesh):
        x = jax.random.normal(jax.random.key(0), (ROWS, HIDDEN), jnp.bfloat16)
        return Program(
            step, [block() for _ in range(LAYERS)], (jax.reshard(x, jax.P("data")),), mesh
        )
