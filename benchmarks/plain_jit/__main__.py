"""Times steps of a plain `jit` model at Llama-3-8B's layer size, a process for each rank.

xla      examples/plain.py as XLA runs it, with its collectives in command buffers
fuse     the same step under `fuse`
by hand  examples/llama.py, which calls this library in a `shard_map`
"""

import argparse
import json
import signal
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.plain_jit import processes
from benchmarks.plain_jit.job import BY_HAND, FORMS, WORKS, XLA, Case, Job
from jax_custom_ar._cli import arguments
from jax_custom_ar._planner._exchanges import STRATEGIES

_LINE = "{:<8} {:>2} {:>5} {:>15} {:>15} {:>15} {:>9} {:>13} {:>8} {:>8}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.plain_jit",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )

    def count(name: str, default: int | list[int], meaning: str) -> None:
        parser.add_argument(
            name,
            type=arguments.positive,
            nargs="+" if isinstance(default, list) else None,
            default=default,
            metavar="N",
            help=f"{meaning} (default: %(default)s)",
        )

    count("--worlds", [2, 4], "numbers of ranks")
    count("--rows", [1, 4, 16, 64], "sequences in a decode step, of one new token each")
    count("--tokens", [4096], "rows of a prefill or a gradient step")
    count("--layers", 4, "layers")
    count("--context", 256, "positions in the KV cache")
    count("--steps", 16, "decode steps in the compiled loop")
    count("--rounds", 7, "samples for each median")
    count("--threads", 4, "sizes that a rank compiles at once")
    count("--timeout", 300, "seconds until one world's processes are killed")
    add = parser.add_argument
    add("--works", nargs="+", choices=WORKS, default=[*WORKS], help="kinds of step (default: all)")
    add("--strategy", choices=STRATEGIES, default="auto", help="for fuse")
    add("--axes", choices=["automatic", "explicit"], default="automatic", help="of the mesh")
    add("--nccl", type=Path, metavar="FILE", help="libnccl.so.2, 2.30 or later, to share a GPU")
    add("--tiny", action="store_true", help="a small model, to see that it runs")
    add("--emulated", action="store_true", help="without a GPU: the kernels, built for the host")
    add("--json", type=arguments.output_file, metavar="FILE")
    return parser


def _check(job: Job, worlds: Sequence[int], nccl: Path | None) -> None:
    if job.steps > job.context:
        raise ValueError(f"--steps is {job.steps}; pass at most --context, {job.context}")
    for world in worlds:
        job.config.check_ranks(world)
    processes.check_worlds(worlds, nccl)


def _line(case: Case) -> str:
    times = (f"{case.median(form):.1f}±{case.spread(form):.1f}" for form in FORMS)
    ratios = (f"{case.ratio(against):.3f}" for against in (XLA, BY_HAND))
    checks = f"{max(case.errors.values()):.1e}", f"{case.queuing:.0%}"
    line = _LINE.format(case.work, case.world, case.rows, *times, *ratios, *checks)
    return "\n".join([line, *(f"   INVALID: {problem}" for problem in case.problems)])


def _summary(cases: Sequence[Case], against: str) -> str:
    mean = statistics.geometric_mean(case.ratio(against) for case in cases)
    worst = max(cases, key=lambda case: case.ratio(against))
    return (
        f"{worst.work}, fuse / {against}: {mean:.3f} as a geometric mean, and at worst "
        f"{worst.ratio(against):.3f}, at W = {worst.world} and m = {worst.rows}"
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = vars(parser.parse_args(argv))
    worlds, nccl, path = (options.pop(name) for name in ("worlds", "nccl", "json"))
    job = Job(**options)
    try:
        _check(job, worlds, nccl)
    except ValueError as error:
        parser.error(str(error))

    config, start, failed = job.config, time.monotonic(), False
    print(
        f"Microseconds a step, as median±interquartile range: {config.layers} layers of "
        f"h = {config.hidden} in bfloat16,\n{job.context} cached positions, a vocabulary of "
        f"{config.vocab}, {job.axes} axes."
    )
    headings = "step", "W", "m", *FORMS, "fuse/xla", "fuse/by hand", "error", "queuing"
    print(_LINE.format(*headings), flush=True)
    cases: list[Case] = []
    record: dict[str, Any] = {"options": options, "machine": None, "cases": []}
    for world in worlds:
        try:
            for answer in processes.answers(job, world, nccl):
                record["machine"] = answer.get("machine", record["machine"])
                if "progress" in answer:
                    seconds = time.monotonic() - start
                    print(f"[{seconds:3.0f} s] W = {world}: {answer['progress']}", file=sys.stderr)
                    continue
                cases.append(Case(**answer["case"]))
                print(_line(cases[-1]), flush=True)
                record["cases"].append(answer["case"] | {"shared_gpu": processes.share_gpus(world)})
                if path:
                    path.write_text(json.dumps(record, indent=1) + "\n")
        except processes.RankFailed as error:
            print(f"W = {world} failed:\n{error}", file=sys.stderr)
            failed = True
            break

    if valid := [case for case in cases if not case.problems]:
        for work in dict.fromkeys(case.work for case in valid):
            own = [case for case in valid if case.work == work]
            print(_summary(own, XLA), _summary(own, BY_HAND), sep="\n")
        print("Measured on {card}, with JAX {jax}.".format(**record["machine"]))
        print("XLA's own kernels for the devices of one process are not compared.")
    if shared := [*filter(processes.share_gpus, worlds)]:
        print(f"For W in {shared}, ranks share a GPU's bandwidth under MPS, and no link is timed.")
    return int(failed or len(valid) < len(cases))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the ranks end too
    sys.exit(main())
