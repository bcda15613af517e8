"""What the lossy `fp8_wire` strategy does to the example model's logits, on 3 vmap ranks.

python -m benchmarks.fp8_wire_logits
"""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from examples import checkpoint, llama
from examples.ranks import Ranks
from jax_custom_ar._base import _text

_REFERENCE = Path(__file__).parents[1] / "tests/data/smollm2_reference.json"


def logits(model: str, tokens: list[int], dtype: DTypeLike, strategy: str) -> np.ndarray:
    config, params = checkpoint.load(checkpoint.locate(model), dtype)
    ranks = Ranks(3)
    forward = jax.jit(llama.parallel_forward(config, llama.Fused(strategy), ranks))
    placed = ranks.place(params, llama.param_specs(config))
    return np.asarray(forward(placed, jnp.array([tokens]), None, 0)[0][0], np.float32)


def main() -> None:
    reference = json.loads(_REFERENCE.read_text())
    model, tokens = reference["model"], reference["prompt_tokens"] + reference["greedy_tokens"]
    exact = logits(model, tokens, jnp.float32, "deterministic")
    lines = []
    for strategy in ("deterministic", "fp8_wire"):
        got = logits(model, tokens, jnp.bfloat16, strategy)
        log_p, log_q = jax.nn.log_softmax(exact), jax.nn.log_softmax(got)
        lines.append(
            [
                strategy,
                f"{np.linalg.norm(got - exact) / np.linalg.norm(exact):.1%}",
                f"{(jnp.exp(log_p) * (log_p - log_q)).sum(-1).mean():.4f}",
                f"{(got.argmax(-1) == exact.argmax(-1)).sum()} of {len(tokens)}",
            ]
        )
    print(f"{model} on {jax.devices()[0].device_kind}: bfloat16 against exact float32")
    print(_text.table(["strategy", "logits' error", "mean KL, nats", "same top token"], lines))


if __name__ == "__main__":
    main()
