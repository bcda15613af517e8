"""The repositories and their models."""

import dataclasses
import importlib
from pathlib import Path
from typing import Any

from benchmarks.survey.adapters import Program


@dataclasses.dataclass(frozen=True)
class Repository:
    """`commit` is the one that the adapter is written for."""

    owner: str
    name: str
    commit: str


@dataclasses.dataclass(frozen=True)
class Model:
    """`function` of the repository's adapter builds it. A checkout that has it has `file`."""

    repository: Repository
    file: str
    function: str
    options: dict[str, Any] = dataclasses.field(default_factory=dict)

    def build(self, checkout: Path) -> Program:
        # Only now, because each adapter needs other packages.
        adapter = f"benchmarks.survey.adapters.{self.repository.name.replace('-', '_').lower()}"
        return getattr(importlib.import_module(adapter), self.function)(checkout, **self.options)


EXAMPLES, MAXTEXT, BONSAI, FLAX, SGLANG, SKYRL, VISION, DIFFUSION = REPOSITORIES = (
    Repository("jax-ml", "jax-llm-examples", "8b4b246"),
    Repository("AI-Hypercomputer", "maxtext", "e591f30cb"),
    Repository("jax-ml", "bonsai", "3628425"),
    Repository("google", "flax", "18f8f311"),
    Repository("sgl-project", "sglang-jax", "cddbf6f1"),
    Repository("NovaSky-AI", "SkyRL", "a956457"),
    Repository("google-research", "big_vision", "0127fb6"),
    Repository("AI-Hypercomputer", "maxdiffusion", "7cfb8801"),
)


def _example(name: str, /, function: str = "", **options: Any) -> Model:
    file = f"{options.get('folder', name)}/{name}_jax/model.py"
    return Model(EXAMPLES, file, function or name, options)


def _maxtext(decoder: str, function: str = "forward", **options: Any) -> Model:
    file = f"src/maxtext/models/{decoder}.py"
    return Model(MAXTEXT, file, function, {"decoder": decoder, **options})


_SGLANG_LINEAR = "python/sgl_jax/srt/layers/linear.py"
_SKYRL_QWEN3, _VIT = "skyrl/tx/models/qwen3.py", "big_vision/models/vit.py"
_GEMMA = "examples/gemma/transformer.py"
_FLUX = "src/maxdiffusion/models/flux/transformers/transformer_flux_flax.py"
MODELS = {
    "llama3": _example("llama3"),
    "llama3-int8": _example("llama3", int8=True),
    "gpt-oss": _example("gpt_oss"),
    "deepseek-r1": _example("deepseek_r1", "latent_attention", folder="deepseek_r1_jax"),
    "kimi-k2": _example("kimi_k2", "latent_attention", folder="kimi_k2"),
    "qwen3": _example("qwen3"),
    "llama4": _example("llama4"),
    "gemma4": _example("gemma4"),
    "nemotron3": _example("nemotron3"),
    "maxtext-llama2": _maxtext("llama2"),
    "maxtext-gemma2": _maxtext("gemma2"),
    "maxtext-qwen3": _maxtext("qwen3"),
    "maxtext-mixtral": _maxtext("mixtral"),
    "bonsai-qwen3": Model(BONSAI, "bonsai/models/qwen3/modeling.py", "qwen3"),
    "flax-gemma": Model(FLAX, _GEMMA, "gemma"),
    "sglang-layers": Model(SGLANG, _SGLANG_LINEAR, "layers"),
    "sglang-layers-fp8": Model(SGLANG, _SGLANG_LINEAR, "layers", {"fp8": True}),
    "skyrl-qwen3": Model(SKYRL, _SKYRL_QWEN3, "qwen3", {"adapters": 0}),
    "skyrl-qwen3-lora": Model(SKYRL, _SKYRL_QWEN3, "qwen3", {"adapters": 4}),
    "bonsai-dinov3": Model(BONSAI, "bonsai/models/dinov3/modeling.py", "dinov3"),
    "vit": Model(VISION, _VIT, "vit", {"scan": False}),
    "vit-scan": Model(VISION, _VIT, "vit", {"scan": True}),
    "flux": Model(DIFFUSION, _FLUX, "flux"),
    "train-maxtext": _maxtext("llama2", "train"),
    "train-maxtext-sequence": _maxtext("llama2", "train", axis="tensor_sequence"),
    "train-skyrl-lora": Model(SKYRL, _SKYRL_QWEN3, "train", {"adapters": 4}),
    "train-skyrl-lora-fsdp": Model(SKYRL, _SKYRL_QWEN3, "train", {"adapters": 4, "fsdp": 2}),
    "train-flax-gemma": Model(FLAX, _GEMMA, "train"),
    "train-vit": Model(VISION, _VIT, "train"),
}
