"""Fine-tunes a tensor-parallel Llama with and without `fuse`, and prints the losses side by side.

A third run, on one rank, shows how far another order of summation alone moves the loss.
"""

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

import jax_custom_ar as car
from examples import checkpoint, llama, plain
from examples.blocks import Config, Layer, Params
from examples.ranks import AXIS, WHOLE, Ranks, allow_cpu_mesh

Forward = Callable[[Params, Array], Array]
DEFAULT_TEXT = Path(__file__).parents[1] / "LICENSE"


def training_step(forward: Forward, optimizer: optax.GradientTransformation, dtype: str) -> Any:
    """(params, state, tokens) -> (params, state, loss). The weights stay in float32."""

    def loss(params: Params, tokens: Array) -> Array:
        logits = forward(jax.tree.map(lambda w: w.astype(dtype), params), tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    def step(params: Params, state: Any, tokens: Array) -> tuple[Params, Any, Array]:
        value, gradients = jax.value_and_grad(loss)(params, tokens)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    return jax.jit(step, donate_argnums=(0, 1))


def _plain(config: Config, ranks: Ranks, sequence_parallel: bool) -> Forward:
    assert ranks.mesh is not None
    between = PartitionSpec(None, AXIS) if sequence_parallel else WHOLE
    return partial(plain.training_forward, config, NamedSharding(ranks.mesh, between))


def _by_hand(config: Config, ranks: Ranks, reduction: llama.Reduction) -> Forward:
    parallel = llama.parallel_forward(config, reduction, ranks)

    def forward(params: Params, tokens: Array) -> Array:
        layers = tuple(map(Layer._make, zip(*params.layers[0], strict=True)))
        return parallel(params._replace(layers=layers), tokens, None, 0)[0]

    return forward


def _specs(config: Config, ranks: Ranks) -> Params:
    """Of stacked layers. Where the ranks do not divide the KV heads, each has all of attention."""
    split = ["gate", "up", "down"]
    if config.kv_heads % ranks.size == 0:
        split += ["query", "key", "value", "output"]
    layer = Layer._make(PartitionSpec(None, AXIS) if n in split else WHOLE for n in Layer._fields)
    return Params(WHOLE, (layer,), WHOLE, WHOLE)


def _batches(args: argparse.Namespace, folder: Path) -> np.ndarray:
    """Passages from random places in the text, as [steps, batch, length + 1]."""
    text = args.text.read_text(encoding="utf-8", errors="replace")
    tokens = np.array(checkpoint.load_tokenizer(folder).encode(text).ids, np.int32)
    if len(tokens) <= args.length:
        raise ValueError(
            f"--text is {args.text}, which has {len(tokens)} tokens; "
            f"pass one with more than --length, which is {args.length}"
        )
    shape = args.steps, args.batch, 1
    starts = np.random.default_rng(0).integers(len(tokens) - args.length, size=shape)
    return tokens[starts + np.arange(args.length + 1)]


def _check(args: argparse.Namespace) -> None:
    for name in ("steps", "ranks", "batch", "length", "learning_rate"):
        if not 0 < (value := vars(args)[name]) < math.inf:
            raise ValueError(f"--{name.replace('_', '-')} is {value}; pass a positive number")
    if (args.sequence_parallel or args.by_hand) and args.length % args.ranks:
        raise ValueError(f"--length is {args.length}; pass a multiple of the {args.ranks} ranks")


def _curves(args: argparse.Namespace) -> dict[str, list[float]]:
    """Each run's loss before each step."""
    _check(args)
    folder = checkpoint.locate(args.model)
    batches = _batches(args, folder)
    config, start = checkpoint.load(folder, np.float32, args.layers)
    start = start._replace(layers=(jax.tree.map(lambda *w: np.stack(w), *start.layers),))
    if config.intermediate % args.ranks:
        raise ValueError(
            f"--ranks is {args.ranks}; pass a divisor of the {config.intermediate} MLP features"
        )
    ranks = Ranks.for_plain_jit(args.ranks)
    assert ranks.mesh is not None
    one = Ranks.on_mesh(1, ranks.mesh.devices[0].platform)
    optimizer = optax.adamw(args.learning_rate)
    step = partial(training_step, optimizer=optimizer, dtype=args.dtype)

    def initial(ranks: Ranks) -> tuple[Params, Any]:
        # Copies, because the steps donate them, and a CPU's array can share NumPy's memory.
        params = ranks.place(jax.tree.map(np.copy, start), _specs(config, ranks))
        with jax.set_mesh(ranks.mesh):
            return params, optimizer.init(params)

    unfused = step(_plain(config, ranks, args.sequence_parallel))
    fused = car.fuse(unfused)  # the one line
    runs = {"without fuse": (unfused, ranks), "with fuse": (fused, ranks)}
    runs["one rank"] = step(_plain(config, one, False)), one
    if args.by_hand:
        runs["by hand"] = step(_by_hand(config, ranks, llama.Fused())), ranks
        runs["by hand, sequence"] = step(_by_hand(config, ranks, llama.SequenceParallel())), ranks

    report = fused.report(*initial(ranks), batches[0])
    if not report.fused:
        sys.exit(f"{report}\n\nerror: nothing was fused, so there is nothing to compare")
    summary = str(report) if args.report else str(report).partition("\n")[0]
    print(f"{config.layers} layers, {args.dtype}, {ranks.devices}: {summary}", file=sys.stderr)

    def train(step: Any, ranks: Ranks) -> list[float]:
        (params, state), losses = initial(ranks), []
        for tokens in batches:
            params, state, loss = step(params, state, tokens)
            losses.append(float(loss))
        return losses

    return {name: train(*run) for name, run in runs.items()}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m examples.train", description=__doc__)
    add = parser.add_argument
    add("--model", default=checkpoint.DEFAULT_MODEL, help="hub name or folder")
    add("--text", type=Path, default=DEFAULT_TEXT, help="a UTF-8 file (default: LICENSE)")
    add("--steps", type=int, default=8, help="of AdamW (default: 8)")
    add("--learning-rate", type=float, default=1e-4, help="(default: 1e-4)")
    add("--batch", type=int, default=2, help="sequences in a step (default: 2)")
    add("--length", type=int, default=48, help="tokens in a sequence (default: 48)")
    add("--ranks", type=int, default=3, help="must divide the MLP's width (default: 3)")
    add("--layers", type=int, help="train only the first LAYERS layers")
    add("--dtype", choices=["float32", "bfloat16"], default="float32", help="of the arithmetic")
    add("--sequence-parallel", action="store_true", help="split the sequence between the matmuls")
    add("--by-hand", action="store_true", help="also train the two shard_map forms")
    add("--report", action="store_true", help="print fuse's whole report")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    try:
        curves = _curves(parser.parse_args(argv))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    losses = np.transpose(list(curves.values()))
    rows = [["step", *curves]]
    rows += [[str(step), *(f"{loss:.6f}" for loss in row)] for step, row in enumerate(losses)]
    gaps = abs(losses[:, 1:] - losses[:, :1]).max(axis=0)
    rows.append(["largest gap", "", *(f"{gap:.1e}" for gap in gaps)])
    for row in rows:
        cells = zip(row, rows[0], strict=True)
        print(*(cell.rjust(max(len(title), 11)) for cell, title in cells), sep="  ")
    if not np.isfinite(losses).all():
        sys.exit("error: a loss is not finite")


if __name__ == "__main__":
    allow_cpu_mesh(_parser().parse_args().ranks)
    main()
