"""Continues a prompt greedily with a tensor-parallel Llama."""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

import jax
import numpy as np
from tokenizers import Tokenizer

from examples import checkpoint, llama
from examples.ranks import Ranks


def generate(
    config: llama.Config,
    reduction: llama.Reduction,
    ranks: Ranks,
    params: llama.Params,
    prompt: Sequence[int],
    count: int,
) -> Iterator[tuple[int, np.ndarray]]:
    """Yields `count` greedy tokens, each with the logits that chose it."""
    if not prompt:
        raise ValueError("prompt has no tokens; pass at least one")
    if count < 1:
        raise ValueError(f"asked for {count} new tokens; pass at least 1")
    step = jax.jit(llama.parallel_forward(config, reduction, ranks), donate_argnums=2)
    params = ranks.place(params, llama.param_specs(config))
    cache = llama.empty_cache(config, ranks, 1, len(prompt) + count, params.embedding.dtype)
    tokens, position = list(prompt), 0
    for _ in range(count):
        logits, cache = step(params, np.array([tokens], np.int32), cache, position)
        last = np.asarray(logits)[0, -1]
        tokens, position = [int(last.argmax())], position + len(tokens)
        yield tokens[0], last


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m examples.generate", description=__doc__)
    add = parser.add_argument
    add("prompt", nargs="?", default="Gravity is the force that")
    add("--model", default=checkpoint.DEFAULT_MODEL, help="hub name or folder")
    add("--tokens", type=int, default=32, help="the most tokens to add (default: 32)")
    add("--ranks", type=int, default=3, help="must divide the KV heads (default: 3)")
    add("--layers", type=int, help="run only the first LAYERS layers")
    add("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    add("--strategy", help="the fused call's strategy (default: auto)")
    add("--shard-residual", action="store_true", help="each rank keeps only its residual rows")
    add("--unfused", action="store_true", help="psum, add and RMSNorm in plain JAX")
    return parser


def _run(args: argparse.Namespace) -> str:
    reduction: llama.Reduction = llama.Fused(args.strategy or "auto", args.shard_residual)
    if args.unfused:
        if args.strategy or args.shard_residual:
            raise ValueError("--strategy and --shard-residual need the fused call; drop --unfused")
        reduction = llama.Unfused()

    folder = checkpoint.locate(args.model)
    if not (folder / "tokenizer.json").is_file():
        raise ValueError(f"--model is {args.model}, which has no tokenizer.json")
    tokenizer: Any = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # from tokenizers 1.0, only a compiled one encodes
        tokenizer = tokenizer.compile()
    end_tokens = np.ravel(checkpoint.read_settings(folder).get("eos_token_id", []))
    config, params = checkpoint.load(folder, args.dtype, args.layers)
    config.check_ranks(args.ranks)
    ranks = Ranks.choose(args.ranks)
    print(f"{config.layers} layers, {args.dtype}, {ranks}, {reduction}", file=sys.stderr)

    prompt = list(tokenizer.encode(args.prompt).ids)
    steps = generate(config, reduction, ranks, params, prompt, args.tokens)
    new = takewhile(lambda token: token not in end_tokens, (token for token, _ in steps))
    return tokenizer.decode([*prompt, *new])


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    try:
        print(_run(parser.parse_args(argv)))
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    # JAX reads these when it starts. A CPU mesh needs a device and a thread for each rank.
    _ranks = max(_parser().parse_args().ranks, 1)
    jax.config.update("jax_num_cpu_devices", _ranks)
    os.environ.setdefault("PJRT_NPROC", str(max(2 * _ranks, os.cpu_count() or 1)))
    main()
