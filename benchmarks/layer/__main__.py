"""Times one rank's share of a decode layer on one GPU, in each way to get from matmul to matmul.

The weights of its eight layers do not fit the L2 cache. A form's exposed cost is its time, less
that of XLA's matmuls alone at these or more rows, whichever is least.
"""

import argparse
import functools
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_custom_ar as car
from benchmarks import hosted, programs
from benchmarks.layer import forms, overlap
from benchmarks.layer.forms import (
    ALONE,
    EXCHANGE,
    EXCHANGE_INSIDE,
    NORM,
    NORM_INSIDE,
    PREFETCHING,
    XLA,
)
from jax_custom_ar._base import _native, _text
from jax_custom_ar._base._compiler import Compiler
from jax_custom_ar._measure import machine
from jax_custom_ar._measure.workloads import WrongResult, relative_error

_TRIPS, _TOLERANCE = 24, 0.05
_REFERENCES = {NORM: XLA, NORM_INSIDE: XLA, PREFETCHING: EXCHANGE, EXCHANGE_INSIDE: EXCHANGE}
Runs = dict[str, Callable[[], Any]]


def compiled(
    share: forms.Share, layers: list[forms.Layer], transposed: bool, trips: int, rows: int
) -> Runs:
    """For each form, a function that gives the results of the first trip and of the last."""
    drawn = np.random.default_rng(0).normal(size=(rows, share.qkv + share.hidden))
    qkv, residual = np.split(drawn.astype(jnp.bfloat16), [share.qkv], 1)

    def build(name: str) -> Callable[[], Any]:
        step = functools.partial(forms.FORMS[name], transposed)

        def looped(layers: list[forms.Layer], state: Any) -> Any:
            def trip(i: int, carried: Any) -> Any:
                state = forms.through(step, share.attention, layers, carried[1])
                return jnp.where(i == 0, state[0], carried[0]), state

            return jax.lax.fori_loop(0, trips, trip, (state[0], state))[0]

        kept = np.stack([residual] * forms.WORLD) if name in forms.WITH_RANKS else residual
        state = jax.device_put((qkv, kept))
        return functools.partial(jax.jit(looped).lower(layers, state).compile(), layers, state)

    return {name: build(name) for name in forms.FORMS}


def measure(runs: Runs, rounds: int, trips: int) -> dict[str, programs.Time]:
    for name, reference in _REFERENCES.items():
        error = relative_error(np.asarray(runs[name]()), np.asarray(runs[reference]()))
        if not error <= _TOLERANCE:
            raise WrongResult(f"the layers are off by {error:.2g} in the form '{name}'")
    return programs.race(runs, rounds, 2, trips * forms.LAYERS)


def _lines(name: str, by_rows: dict[int, dict[str, programs.Time]]) -> list[list[Any]]:
    lines = []
    for rows, times in by_rows.items():
        floor = min(other[ALONE].us for more, other in by_rows.items() if more >= rows)
        exposed = (times[EXCHANGE_INSIDE].us - floor) / (times[EXCHANGE].us - floor)
        ratios = (times[NORM].us / times[XLA].us, times[NORM_INSIDE].us / times[XLA].us, exposed)
        lines.append([name, rows, *times.values(), *(f"{ratio:.2f}" for ratio in ratios)])
    return lines


def _parser() -> argparse.ArgumentParser:
    parser = programs.parser("layer", __doc__, (1, 4, 16, 64))
    add = parser.add_argument
    add("--models", nargs="+", choices=forms.MODELS, default=[*forms.MODELS][:3])
    add("--transposed", action="store_true", help="weights are [out, in], as PyTorch's are")
    add("--overlap", action="store_true", help="also time a start and its finish")
    add("--link", action="store_true", help="exchanges take 2 µs longer")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    if options.link:
        _native.use_compiler(Compiler(hosted.with_link(_native.compiler.headers, "layer")))
    shares = {"tiny": forms.TINY} if options.tiny else {n: forms.MODELS[n] for n in options.models}
    trips, cases, lines, pairs = 1 if options.tiny else _TRIPS, [], [], list[list[Any]]()
    # The two ranks stand for GPUs of their own, so the plan is the one for a node.
    with car.connect_vmap(forms.WORLD, topology=car.Topology(forms.WORLD, "nvswitch")):
        for name, share in shares.items():
            keys = map(jax.random.key, range(forms.LAYERS))
            layers = [forms.weights(share, options.transposed, key) for key in keys]
            build = functools.partial(compiled, share, layers, options.transposed, trips)
            with ThreadPoolExecutor(4) as pool:
                built_runs = dict(zip(options.rows, pool.map(build, options.rows), strict=True))
            times = {m: measure(runs, options.rounds, trips) for m, runs in built_runs.items()}
            cases += [{"model": name, "rows": m, "times": own} for m, own in times.items()]
            lines += _lines(name, times)
            programs.store(options, cases)
            if options.overlap and not options.transposed and not pairs:
                each = (
                    (m, overlap.measure(layers, m, options.rounds, trips)) for m in options.rows
                )
                pairs = [[name, m, *found.values()] for m, found in each]
    link = "a link of 2 µs" if options.link else "no link"
    print(f"us a layer ± spread, on one {machine.describe()['card']}, with {link}")
    ratios = [f"{NORM}/XLA's", f"{NORM_INSIDE}/XLA's", "exposed: with/without"]
    print(_text.table(["model", "m", *forms.FORMS, *ratios], lines))
    if pairs:
        print("us for a call and two independent matmuls")
        print(_text.table(["model", "m", "whole", "start and finish"], pairs))
    return 0


if __name__ == "__main__":
    sys.exit(main())
