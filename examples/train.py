"""Trains a small Llama for a few steps in four ways, and prints their losses side by side.

python -m examples.train --steps 8
"""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_custom_ar as car
from examples import llama
from examples.ranks import Ranks

CONFIG = llama.Config(
    vocab=64, hidden=64, intermediate=128, layers=2, heads=4, kv_heads=4, head_dim=16
)
LEARNING_RATE = 0.1


def models(config: llama.Config, ranks: Ranks) -> dict[str, Callable[..., Any]]:
    """The model as plain JAX, the same code under `fuse`, and two that call the library."""
    unfused = llama.parallel_forward(config, llama.Unfused(), ranks)
    by_hand = llama.parallel_forward(config, llama.Fused(), ranks)
    sequence = llama.parallel_forward(config, llama.SequenceParallel(), ranks)
    # Under `vmap` a `psum` exchanges nothing, so by default `fuse` would leave it.
    fused = car.fuse(unfused, strategy="auto" if ranks.mesh else "deterministic")
    return {"unfused": unfused, "fuse": fused, "by hand": by_hand, "sequence": sequence}


def train(forward: Callable[..., Any], params: llama.Params, steps: int, vocab: int) -> list[float]:
    """The loss before each step of gradient descent on sequences that count upwards."""

    def loss(params: llama.Params, tokens: jax.Array) -> jax.Array:
        logits, _ = forward(params, tokens[:, :-1], None, 0)
        chosen = jax.nn.one_hot(tokens[:, 1:], vocab) * jax.nn.log_softmax(logits)
        return -chosen.sum(-1).mean()

    @jax.jit
    def step(params: llama.Params, tokens: jax.Array) -> tuple[llama.Params, jax.Array]:
        value, grads = jax.value_and_grad(loss)(params, tokens)
        return jax.tree.map(lambda p, g: p - LEARNING_RATE * g, params, grads), value

    losses = []
    for starts in np.random.default_rng(0).integers(vocab, size=(steps, 8, 1)):
        params, value = step(params, (starts + np.arange(17)) % vocab)
        losses.append(float(value))
    return losses


def curves(config: llama.Config, ranks: Ranks, steps: int, dtype: Any) -> dict[str, list[float]]:
    params = llama.random_params(config, jax.random.key(0), dtype)
    params = ranks.place(params, llama.param_specs(config))
    return {
        name: train(f, params, steps, config.vocab) for name, f in models(config, ranks).items()
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--ranks", type=int, default=4, choices=(1, 2, 4))
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"))
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error(f"--steps is {args.steps}; pass at least 1")
    jax.config.update("jax_num_cpu_devices", args.ranks)

    ranks = Ranks.choose(args.ranks)
    losses = curves(CONFIG, ranks, args.steps, jnp.dtype(args.dtype))
    print(ranks)
    print("step", *(f"{name:>9}" for name in losses))
    for index, row in enumerate(zip(*losses.values(), strict=True)):
        print(f"{index:4}", *(f"{value:9.5f}" for value in row))


if __name__ == "__main__":
    main()
