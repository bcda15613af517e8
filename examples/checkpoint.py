"""Reads a Llama checkpoint in Hugging Face's safetensors layout."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
from jax.typing import DTypeLike
from safetensors import safe_open
from tokenizers import Tokenizer

from examples.llama import Config, Layer, Params

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDING, HEAD, FINAL_NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
_LAYER_TENSORS = Layer(
    attention_norm="input_layernorm",
    query="self_attn.q_proj",
    key="self_attn.k_proj",
    value="self_attn.v_proj",
    output="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    gate="mlp.gate_proj",
    up="mlp.up_proj",
    down="mlp.down_proj",
)
# Any other value would load without complaint and give wrong logits.
_SUPPORTED = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_scaling": None,
    "rope_type": "default",
}


def locate(model: str) -> Path:
    """The folder `model`, or else the hub's model of that name, downloaded on first use."""
    if Path(model).is_dir():
        return Path(model)
    files = ["config.json", "tokenizer.json", "model*.safetensors"]
    try:
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=files))
    except (OSError, ValueError) as error:
        raise ValueError(
            f"model is {model!r}, which is no folder and could not be downloaded ({error}); "
            f"pass a checkpoint's folder or a name such as {DEFAULT_MODEL}"
        ) from error


def read_settings(folder: Path, layers: int | None = None) -> dict[str, Any]:
    """The contents of config.json, for the model cut to its first `layers` layers."""
    settings = json.loads((folder / "config.json").read_text())
    settings |= settings.get("rope_parameters") or {}  # where transformers 5 keeps rope_theta
    for name, supported in _SUPPORTED.items():
        if settings.get(name, supported) != supported:
            raise ValueError(
                f"{folder / 'config.json'} has {name}={settings[name]!r}, "
                f"but this example implements only {supported!r}"
            )
    if layers is not None:
        stored = settings["num_hidden_layers"]
        if not 1 <= layers <= stored:
            raise ValueError(f"layers is {layers}, but the model has {stored}; pass 1 to {stored}")
        settings["num_hidden_layers"] = layers
    return settings


def read_tensors(folder: Path, settings: dict[str, Any]) -> dict[str, np.ndarray]:
    """The tensors that `settings` calls for, with their stored names and dtypes."""
    wanted = {EMBEDDING, FINAL_NORM}
    if not settings.get("tie_word_embeddings", False):
        wanted.add(HEAD)
    for index in range(settings["num_hidden_layers"]):
        wanted.update(_layer_names(index))
    tensors: dict[str, np.ndarray] = {}
    for path in sorted(folder.glob("model*.safetensors")):
        with safe_open(path, framework="numpy") as file:
            tensors |= {name: file.get_tensor(name) for name in wanted.intersection(file.keys())}
    if missing := sorted(wanted - tensors.keys()):
        raise ValueError(f"no model*.safetensors file in {folder} has the tensor {missing[0]}")
    return tensors


def load(folder: Path, dtype: DTypeLike, layers: int | None = None) -> tuple[Config, Params]:
    """The model in host memory; `Ranks.place` takes it to the devices."""
    settings = read_settings(folder, layers)
    heads = settings["num_attention_heads"]
    config = Config(
        vocab=settings["vocab_size"],
        hidden=settings["hidden_size"],
        intermediate=settings["intermediate_size"],
        layers=settings["num_hidden_layers"],
        heads=heads,
        kv_heads=settings.get("num_key_value_heads") or heads,
        head_dim=settings.get("head_dim") or settings["hidden_size"] // heads,
        eps=settings["rms_norm_eps"],
        rope_theta=float(settings.get("rope_theta", Config.rope_theta)),
    )
    tensors = {name: x.astype(dtype) for name, x in read_tensors(folder, settings).items()}

    def layer(index: int) -> Layer:
        stored = Layer._make(tensors[name] for name in _layer_names(index))
        return stored._replace(output=stored.output.T, down=stored.down.T)

    stack = tuple(layer(index) for index in range(config.layers))
    return config, Params(tensors[EMBEDDING], stack, tensors[FINAL_NORM], tensors.get(HEAD))


def load_tokenizer(folder: Path) -> Any:
    if not (folder / "tokenizer.json").is_file():
        raise ValueError(f"the model in {folder} has no tokenizer.json")
    tokenizer: Any = Tokenizer.from_file(str(folder / "tokenizer.json"))
    # From tokenizers 1.0, only a compiled one encodes.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _layer_names(index: int) -> list[str]:
    return [f"model.layers.{index}.{name}.weight" for name in _LAYER_TENSORS]
