"""Runs public JAX models, unchanged and small, with and without `fuse`, on CPU devices.

Each model runs in its own process, which imports the code of the checkout that you name.
"""

import argparse
import collections
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.survey.adapters import DEVICES
from benchmarks.survey.catalogue import MODELS, REPOSITORIES
from benchmarks.survey.compare import Comparison, Training
from jax_custom_ar._base import _text
from jax_custom_ar._cli import arguments

_ROOT = Path(__file__).parents[2]
# Of the largest logit, or of each gradient. In bfloat16, other rounding comes to about 1%.
_TOLERANCE = 0.05
# A loss is a mean over many tokens, so it is held to one step of bfloat16.
_LOSS_TOLERANCE = 2**-7
_ERROR_LINES = 25


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.survey", description=__doc__)
    add, count = parser.add_argument, arguments.positive
    add("models", nargs="*", help=f"of {', '.join(MODELS)} (default: all in the checkouts)")
    for repository in REPOSITORIES:
        origin = f"a checkout of github.com/{repository.owner}/{repository.name}"
        meaning = f"{origin}, at {repository.commit}"
        add(f"--{repository.name}", dest=repository.name, type=Path, metavar="DIR", help=meaning)
    add("--jobs", type=count, default=1, help="models at once (default: 1)")
    add("--timeout", type=count, default=600, help="seconds for each model (default: 600)")
    add("--verbose", action="store_true", help="list the fused sums too")
    add("--report", action="store_true", help="print each model's whole report")
    return parser


def _checkouts(options: argparse.Namespace) -> dict[str, Path]:
    """The checkout of each model that is to run."""
    if unknown := [name for name in options.models if name not in MODELS]:
        raise ValueError(f"there is no model {unknown[0]!r}; pass any of {', '.join(MODELS)}")
    given = {name: vars(options)[model.repository.name] for name, model in MODELS.items()}
    names = options.models or [name for name in MODELS if given[name]]
    if not names:
        flags = ", ".join(f"--{repository.name}" for repository in REPOSITORIES)
        raise ValueError(f"no checkout is named; pass at least one of {flags}")
    for name in names:
        model, folder = MODELS[name], given[name]
        repository = model.repository
        wanted = f"a checkout of {repository.owner}/{repository.name} at {repository.commit}"
        if folder is None:
            raise ValueError(f"{name} needs --{repository.name}; pass {wanted}")
        if not (folder / model.file).is_file():
            fault = f"has no {model.file}" if folder.is_dir() else "is no folder"
            raise ValueError(f"--{repository.name} is {folder}, which {fault}; pass {wanted}")
    return {name: given[name].resolve() for name in names}


def _run(name: str, checkout: Path, timeout: int) -> Comparison | str:
    """The model's comparison, or else why there is none."""
    # XLA's CPU collectives deadlock when devices outnumber the threads in its pool.
    cpus = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(DEVICES), "PJRT_NPROC": "32"}
    with tempfile.NamedTemporaryFile("r") as answer:
        command = [sys.executable, "-m", "benchmarks.survey.compare", name, str(checkout)]
        try:
            done = subprocess.run(
                [*command, answer.name],
                cwd=_ROOT,
                env=os.environ | cpus,
                capture_output=True,
                text=True,
                timeout=timeout,
            )
        except subprocess.TimeoutExpired:
            return f"it did not end within {timeout} s"
        if done.returncode:
            last = done.stderr.splitlines()[-_ERROR_LINES:]
            return "\n    ".join([f"its process ended with status {done.returncode}", *last])
        return Comparison(**json.load(answer))


def _failure(outcome: Comparison | str) -> str:
    if isinstance(outcome, str):
        return outcome
    training = outcome.training
    if not 0 < outcome.magnitude < float("inf"):
        largest = f"largest {'gradient' if training else 'logit'} is {outcome.magnitude}"
        return f"without fuse its {largest}, so nothing can be compared"
    if training:
        if not training["loss_error"] <= _LOSS_TOLERANCE:
            return f"fuse changes its loss by more than {_LOSS_TOLERANCE:.1%}"
        if not training["gradient_error"] <= _TOLERANCE:
            weight = training["worst_gradient"]
            return f"fuse changes the gradient of {weight} by more than {_TOLERANCE:.0%}"
    elif not outcome.difference <= _TOLERANCE * outcome.magnitude:
        return f"fuse changes its logits by more than {_TOLERANCE:.0%} of the largest"
    return ""


def _row(outcome: Comparison | str) -> list[str]:
    if isinstance(outcome, str):
        return ["failed", "", "", "", "", ""]
    before, after = (
        ", ".join(f"{count} {kind}" for kind, count in sorted(kinds.items())) or "none"
        for kinds in (outcome.before, outcome.after)
    )
    sums = f"{len(outcome.fused)} of {len(outcome.fused) + len(outcome.missed)}"
    logits = f"{outcome.difference:.2g}", f"{outcome.magnitude:.3g}"
    return [before, after, sums, str(outcome.before_norm), *logits]


def _training_row(outcome: Comparison, training: Training) -> list[str]:
    total = training["activation_bytes"]
    return [
        f"{len(outcome.fused)} of {len(outcome.fused) + len(outcome.missed)}",
        f"{total / 2**20:.2f}",
        f"{training['bytes_ours'] / total:.1%}" if total else "",
        f"{training['other_bytes'] / 2**20:.2f}",
        f"{training['memory']:.3f}",
        f"{training['compiling']:.2f}",
        f"{training['loss_error']:.1e}",
        f"{training['gradient_error']:.1e}",
    ]


def _print_tables(outcomes: dict[str, Comparison | str]) -> None:
    passes, steps = [], []
    for name, outcome in outcomes.items():
        if isinstance(outcome, Comparison) and outcome.training:
            steps.append([name, *_training_row(outcome, outcome.training)])
        else:
            passes.append([name, *_row(outcome)])
    if passes:
        header = ["model", "collectives before", "after", "sums fused", "missed before a norm"]
        print(f"\n{_text.table([*header, 'difference', 'largest logit'], passes, left=3)}")
    if steps:
        header = ["training step", "sums fused", "activations, MiB", "ours", "weights, MiB"]
        header += ["peak memory", "compile time", "loss error", "gradient error"]
        print(f"\n{_text.table(header, steps, left=1)}")
        print("Bytes are those on the tensor axis. Memory and time are with fuse, over without.")


def _notes(outcome: Comparison | str, verbose: bool, report: bool) -> list[str]:
    notes = [f"FAILED: {failure}"] if (failure := _failure(outcome)) else []
    if isinstance(outcome, Comparison):
        before, after = sum(outcome.before.values()), sum(outcome.after.values())
        if after > before:
            notes.append(f"fuse adds collectives: {before} before, {after} after")
        if report:
            return [*notes, *outcome.report.splitlines()]
        sites = [f"fused  {site}" for site in outcome.fused if verbose]
        sites += [f"missed {site}" for site in outcome.missed]
        notes += [
            site + f" ({n} times)" * (n > 1) for site, n in collections.Counter(sites).items()
        ]
    return notes


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_intermixed_args(argv)
    try:
        checkouts = _checkouts(options)
    except ValueError as error:
        parser.error(str(error))

    outcomes = {}
    with ThreadPoolExecutor(options.jobs) as pool:
        running = pool.map(lambda name: _run(name, checkouts[name], options.timeout), checkouts)
        for name, outcome in zip(checkouts, running, strict=True):
            outcomes[name] = outcome
            notes = _notes(outcome, options.verbose, options.report) or ["every sum is fused"]
            print("\n  ".join([name, *notes]).replace(f"{checkouts[name]}/", ""), flush=True)
    _print_tables(outcomes)
    return int(any(map(_failure, outcomes.values())))


if __name__ == "__main__":
    sys.exit(main())
