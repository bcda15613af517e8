"""Run each pattern once, and compare it with unfused JAX."""

import argparse
import dataclasses

from jax_custom_ar._base import _text
from jax_custom_ar._cli import arguments
from jax_custom_ar._measure import sweep, timing
from jax_custom_ar._measure.ranks import Ranks
from jax_custom_ar._measure.workloads import Workload, fused, relative_error, run_once, unfused

_ROWS, _COLUMNS = 4, 4096
_PATTERNS = {
    "all-reduce": ("sum", False),
    "residual, norm": ("norm", False),
    "residual, FP8": ("fp8", False),
    "residual, norm, FP8": ("fp8", True),
    "residual, NVFP4": ("nvfp4", False),
    "residual, norm, NVFP4": ("nvfp4", True),
}
_RESULTS = ("sum", "residual", "norm", "quant")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_world(parser)


def _errors(ranks: Ranks, work: Workload) -> dict[str, float]:
    """Each result's worst error over the ranks. `quant` is held against the unquantised norm."""
    got = run_once(ranks, work, fused(work))
    plain = dataclasses.replace(work, pattern="norm", keep_norm=False) if work.quant else work
    wanted = run_once(Ranks(work.world), plain, unfused(plain))
    if work.quant:
        scales = got.pop("scales", {})
        got["quant"] = {r: work.dequantized(q, scales.get(r)) for r, q in got["quant"].items()}
        wanted["quant"] = wanted["norm"]
    return {
        name: max(relative_error(part, wanted[name][rank]) for rank, part in parts.items())
        for name, parts in got.items()
    }


def _times(ranks: Ranks, works: list[Workload], baseline: str) -> list[list[str]]:
    races = [sweep.race(ranks, work, ["auto"], [baseline]) for work in works]
    cells = []
    for outcome in timing.measure(races):
        for name, failure in outcome.failures.items():
            raise RuntimeError(f"timing {name} failed: {failure}")
        timings = (outcome.timings[name] for name in ("auto", baseline))
        cells.append([_text.microseconds(t.us, t.spread_us, t.clock) for t in timings])
    return cells


def run(options: argparse.Namespace) -> int:
    if options.world == 1:
        raise ValueError("--world is 1; an all-reduce needs at least 2 ranks")
    ranks = Ranks.choose(options.world)
    works = [
        Workload(pattern, ranks.world, _ROWS, _COLUMNS, keep_norm=keep_norm)
        for pattern, keep_norm in _PATTERNS.values()
    ]
    with ranks.connect() as connection:
        print(f"Running on {ranks}: {connection.topology.reason}.")
        print(f"Relative error against unfused JAX, for bfloat16 [{_ROWS}, {_COLUMNS}]:\n")
        header, lines, wrong = ["pattern", *_RESULTS], [], []
        for label, work in zip(_PATTERNS, works, strict=True):
            errors = _errors(ranks, work)
            lines.append([label, *(f"{errors[n]:.1e}" if n in errors else "-" for n in _RESULTS)])
            wrong += [f"{n} of '{label}'" for n, e in errors.items() if not e <= work.tolerance(n)]
        notes = ["quant is dequantised, so it shows the format's own rounding."]
        if ranks.device.platform == "gpu" and not wrong:
            shared = ranks.share_a_gpu(connection)
            baseline = "unfused" if shared else "psum"
            header += ["fused us", f"{baseline} us"]
            lines = [a + b for a, b in zip(lines, _times(ranks, works, baseline), strict=True)]
            notes += [f"{baseline}: {sweep.BASELINES[baseline]}.", *[sweep.SHARED_GPU] * shared]
    print(_text.table(header, lines), "", *notes, sep="\n")
    if wrong:
        raise RuntimeError(f"too far from unfused JAX: {', '.join(wrong)}")
    print("Every result is within rounding of unfused JAX.")
    return 0
