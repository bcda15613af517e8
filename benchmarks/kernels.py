"""Kernels alone, with no XLA around them: ours against FlashInfer's, and each option's."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from benchmarks.harness.benchmark import Benchmark, Target, grid
from benchmarks.harness.contenders import Ready
from benchmarks.harness.placing import Native, Site
from jax_custom_ar._measure.timing import Case, Contender, Runner
from jax_custom_ar._planner._strategies import Request, choose
from jax_custom_ar._planner._topology import Topology

_WORLDS, _COLUMNS = (2, 4, 8), (4096, 8192)
# native/options/options.cc gives these their meaning.
_OPTIONS = (
    *("plain", "float32_weight", "bias", "weight_offset", "round_before_weight", "eps_operand"),
    *("float16", "multicast", "float32_weight+wide_norm", "float32_residual", "sandwich"),
    *("layer_norm", "fp8", "dynamic_fp8", "dynamic_fp8_128", "powers_of_two", "dynamic_int8"),
    *("mxfp8", "nvfp4", "mxfp4"),
)
_THEIRS = "FlashInfer"


class _Graphs(Ready):
    """One contender of the race that a driver has entered."""

    def __init__(self, driver: Any, index: int) -> None:
        self._driver, self._index = driver, index

    @property
    def holds(self) -> Mapping[Hashable, float]:
        return {"the driver's one race": math.inf}

    def start(self, earlier: Mapping[str, Runner]) -> float:
        self._driver.start(self._index)
        return 0.0

    def sample(self) -> Mapping[str, float]:
        return {"device": self._driver.sample(self._index)}


def _planned(case: Case) -> str:
    """The exact exchange for a node of H100s, also past the size where `auto` gives way to XLA."""
    request = Request("deterministic", rows=case.rows, columns=case.columns, world=case.world)
    return choose(Topology(case.world, "nvswitch", card="NVIDIA H100"), request).exchange.id


def _request(case: Case, site: Site, exchange: str, words: Sequence[str]) -> tuple[Any, ...]:
    return exchange, case.pattern, case.world, case.rows, case.columns, words, site.options.sweep


def _option_request(case: Case, site: Site) -> tuple[Any, ...]:
    possible = [name for name in _OPTIONS if case.world > 1 or name != "multicast"]
    return _request(case, site, _planned(case), possible)


def _options(case: Case, site: Site) -> dict[str, Contender]:
    return {
        f"{one['option']}{', other shapes' * bool(one['swept'])}: {one['shape']}": _Graphs(
            site.driver, index
        )
        for index, one in enumerate(site.driver.enter(*_option_request(case, site)))
    }


def _foresee_options(cases: Sequence[Case], site: Site) -> None:
    for case in cases:
        site.driver.foresee(*_option_request(case, site))


def _against_flashinfer(
    exchange: Callable[[Case], str], theirs: str = "any", pdl: bool = False
) -> Callable[[Case, Site], dict[str, Contender]]:
    """`theirs` is the strategy that FlashInfer may use. It gets several launch shapes of each."""

    def contenders(case: Case, site: Site) -> dict[str, Contender]:
        found: dict[str, Contender] = {}
        for index, one in enumerate(
            site.driver.enter(*_request(case, site, exchange(case), [theirs]))
        ):
            family = {"ours": "ours:", "swept": "ours, another way:"}.get(one["library"])
            name = family or f"{_THEIRS}: {one['library']}"
            name += " {strategy} {setting}, {blocks} blocks".format(**one)
            if bool(one["pdl"]) == pdl and (one["library"] != "swept" or site.options.sweep):
                found[name] = _Graphs(site.driver, index)
        return found

    return contenders


def _rivalry(about: str, cases: list[Case], contenders: Any, **more: Any) -> Benchmark:
    return Benchmark(about, Native(driver="flashinfer"), cases, contenders, (_THEIRS,), **more)


_FEW_ROWS = grid(("norm", "fp8"), _WORLDS, (1, 2, 4, 8, 16), _COLUMNS)
_FEW_ROWS = [case for case in _FEW_ROWS if case.world * case.rows <= 32]
_ODD_COLUMNS = (2880, 5120, 7168)

BENCHMARKS = {
    "one_shot": _rivalry(
        "Fused one-shot, with ranks x rows up to 32, against FlashInfer's best kernel.",
        _FEW_ROWS,
        _against_flashinfer(lambda case: "one_shot"),
        goal=2,
        targets=(Target(_THEIRS, 0.68, 0.8),),
    ),
    "one_shot_pdl": _rivalry(
        "The same with programmatic dependent launch on both sides, which XLA's graphs drop.",
        _FEW_ROWS,
        _against_flashinfer(lambda case: "one_shot", pdl=True),
    ),
    "serving": _rivalry(
        "The exchange that is planned for 16 to 256 rows, against FlashInfer's best kernel.",
        grid(["norm"], _WORLDS, (16, 32, 64, 128, 256), _COLUMNS),
        _against_flashinfer(_planned),
        goal=3,
        targets=(Target(_THEIRS, 0.72, 0.95),),
    ),
    "two_shot": _rivalry(
        "Fused two-shot of 256 to 4,096 rows, against FlashInfer's best two-shot kernel.",
        grid(("norm", "fp8"), _WORLDS, (256, 1024, 4096), _COLUMNS)
        + grid(["norm"], _WORLDS, [1001], _ODD_COLUMNS),
        _against_flashinfer(lambda case: "two_shot", "two_shot"),
    ),
    "odd_shapes": _rivalry(
        "Fused one-shot at widths that are no powers of two, against FlashInfer's best kernel.",
        grid(["norm"], _WORLDS, (1, 3), _ODD_COLUMNS),
        _against_flashinfer(lambda case: "one_shot"),
    ),
    "flashinfer_norm": _rivalry(
        "`rms_norm` against FlashInfer's CUDA C++ norms. Its default, in CuTe DSL, is not timed.",
        grid(
            ("in_place", "no_residual"),
            [1],
            (1, 16, 128, 1024, 8192, 65536),
            (64, 128, 512, 2048, 4096, 8192, 16384),
        ),
        _against_flashinfer(lambda case: "none"),
    ),
    "options": Benchmark(
        "Each option and quantiser against the plain fused call.",
        Native(driver="options", mode="vmap"),
        grid(["norm"], (1, *_WORLDS), (1, 4, 16, 32, 64, 128, 256), _COLUMNS),
        _options,
        ("plain",),
        goal=4,
        targets=(Target("plain", 1.2, 1.4),),
        foresee=_foresee_options,
    ),
}
