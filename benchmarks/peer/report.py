"""Our time over FlashInfer's best, for each case and as a suite's means."""

import statistics
from collections.abc import Iterator

from benchmarks.peer.driver import Timing
from benchmarks.peer.suites import Case

_NOTES = {
    "trtllm": "trtllm sums in bfloat16, which is its default.",
    "mnnvl": "mnnvl is patched: W unicast stores replace each kernel's multicast store.",
    "norm.cuh": "norm.cuh has FlashInfer's CUDA C++ norms. Its default, in CuTe DSL, is not timed.",
}


def table(timings: dict[Case, list[Timing]], *, brief: bool) -> Iterator[str]:
    """A line for each case and PDL setting. A brief one has no PDL, and no settings."""
    for case, contenders in timings.items():
        for pdl in (False,) if brief else (False, True):
            alike = [t for t in contenders if t["pdl"] == pdl]
            if not (ours := _best(alike, "ours")):
                continue
            best = _best(alike, *_NOTES)
            ratio = f"{ours['us'] / best['us']:.2f}x" if best else ""
            shown = [t for library in _NOTES if (t := _best(alike, library))]
            shown += [t for t in alike if t["library"] == "swept"]
            cells = "".join(f" | {_label(t)} {_cell(t, brief)}" for t in shown)
            name = f"{case} PDL" if pdl else str(case)
            yield f"{name:30} {ratio:5} {_cell(ours, brief)}{cells}"


def summary(timings: dict[Case, list[Timing]]) -> Iterator[str]:
    ratios: dict[str, dict[Case, float]] = {}
    for case, contenders in timings.items():
        for ours in (t for t in contenders if t["library"] == "ours"):
            peers = [t for t in contenders if t["library"] in _NOTES and t["pdl"] == ours["pdl"]]
            rivals = {"FlashInfer's best": peers}
            for library in ("trtllm", "mnnvl"):
                rivals[f"{library} alone"] = [t for t in peers if t["library"] == library]
            kind = "PDL on" if ours["pdl"] else "PDL off"
            if case.rivals == "two_shot":
                kind = f"two-shot, {kind}"
                rivals["no more blocks"] = [t for t in peers if t["blocks"] <= ours["blocks"]]
            for name, candidates in rivals.items():
                if best := _best(candidates, *_NOTES):
                    ratios.setdefault(f"{kind}, {name}", {})[case] = ours["us"] / best["us"]
    for name, by_case in ratios.items():
        mean = statistics.geometric_mean(by_case.values())
        worst = max(by_case, key=by_case.__getitem__)
        yield (
            f"{name}: geometric mean {mean:.2f}x, worst {by_case[worst]:.2f}x ({worst}), "
            f"{len(by_case)} cases"
        )
    timed = {t["library"] for contenders in timings.values() for t in contenders}
    yield from (note for library, note in _NOTES.items() if library in timed)


def _best(timings: list[Timing], *libraries: str) -> Timing | None:
    candidates = [t for t in timings if t["library"] in libraries]
    return min(candidates, key=lambda t: t["us"]) if candidates else None


def _label(timing: Timing) -> str:
    library = {"swept": "our ", "norm.cuh": ""}.get(timing["library"], f"{timing['library']} ")
    return f"{library}{timing['strategy']}"


def _cell(timing: Timing, brief: bool) -> str:
    if brief:
        return f"{timing['us']:.2f}" + " in pieces" * ("pieces" in timing["setting"])
    setting = f" ({timing['setting']})" if timing["setting"] else ""
    return f"{timing['us']:.2f}±{timing['spread']:.2f}{setting}"
