"""Continues a prompt greedily with a tensor-parallel Llama."""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

import jax
import numpy as np

import jax_custom_ar as car
from examples import checkpoint, llama, plain
from examples.ranks import Ranks, allow_cpu_mesh


def decode(
    step: Callable[..., Any],
    config: llama.Config,
    ranks: Ranks,
    params: llama.Params,
    prompt: Sequence[int],
    count: int,
) -> Iterator[tuple[int, np.ndarray]]:
    """Yields `count` greedy tokens of either form's `step`, each with the logits that chose it."""
    if not prompt:
        raise ValueError("prompt has no tokens; pass at least one")
    if count < 1:
        raise ValueError(f"asked for {count} new tokens; pass at least 1")
    params = ranks.place(params, llama.param_specs(config))
    cache = llama.empty_cache(config, ranks, 1, len(prompt) + count, params.embedding.dtype)
    tokens, position = list(prompt), 0
    for _ in range(count):
        logits, cache = step(params, np.array([tokens], np.int32), cache, position)
        last = np.asarray(logits)[0, -1]
        tokens, position = [int(last.argmax())], position + len(tokens)
        yield tokens[0], last


def generate(
    config: llama.Config,
    reduction: llama.Reduction,
    ranks: Ranks,
    params: llama.Params,
    prompt: Sequence[int],
    count: int,
) -> Iterator[tuple[int, np.ndarray]]:
    """`decode` with the `shard_map` form."""
    step = jax.jit(llama.parallel_forward(config, reduction, ranks), donate_argnums=2)
    return decode(step, config, ranks, params, prompt, count)


def plain_step(config: llama.Config, fuse: bool) -> Callable[..., Any]:
    """The plain form's step: (params, tokens, cache, position) -> (logits, cache)."""
    step = jax.jit(partial(plain.forward, config), donate_argnums=2)
    return car.fuse(step) if fuse else step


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
    add("--unfused", action="store_true", help="plain JAX, without this library")
    add("--plain", action="store_true", help="the model as plain jit and shardings, under fuse")
    add("--axes", choices=["automatic", "explicit"], help="--plain's mesh (default: automatic)")
    return parser


def _run(args: argparse.Namespace) -> str:
    if args.plain and (args.strategy or args.shard_residual):
        raise ValueError("--strategy and --shard-residual need the shard_map form; drop --plain")
    if args.axes and not args.plain:
        raise ValueError("--axes is for the plain form; add --plain")
    reduction: llama.Reduction = llama.Fused(args.strategy or "auto", args.shard_residual)
    if args.unfused:
        if args.strategy or args.shard_residual:
            raise ValueError("--strategy and --shard-residual need the fused call; drop --unfused")
        reduction = llama.Unfused()

    folder = checkpoint.locate(args.model)
    tokenizer = checkpoint.load_tokenizer(folder)
    end_tokens = np.ravel(checkpoint.read_settings(folder).get("eos_token_id", []))
    config, params = checkpoint.load(folder, args.dtype, args.layers)
    config.check_ranks(args.ranks)
    prompt = list(tokenizer.encode(args.prompt).ids)
    if args.plain:
        axes = args.axes or "automatic"
        ranks = Ranks.for_plain_jit(args.ranks, explicit=axes == "explicit")
        form = (
            f"jit over {ranks.devices}, {axes} axes, {'without' if args.unfused else 'with'} fuse"
        )
        step = plain_step(config, fuse=not args.unfused)
        steps = decode(step, config, ranks, params, prompt, args.tokens)
    else:
        ranks = Ranks.choose(args.ranks)
        form = f"{ranks}, {reduction}"
        steps = generate(config, reduction, ranks, params, prompt, args.tokens)
    print(f"{config.layers} layers, {args.dtype}, {form}", file=sys.stderr)
    new = takewhile(lambda token: token not in end_tokens, (token for token, _ in steps))
    return tokenizer.decode([*prompt, *new])


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    try:
        print(_run(parser.parse_args(argv)))
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    allow_cpu_mesh(_parser().parse_args().ranks)
    main()
