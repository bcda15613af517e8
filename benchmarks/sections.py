"""The races behind each speed target. A row's ratio is its first contender over its second."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks import yardsticks
from jax_custom_ar._measure.chains import NO_COMMAND_BUFFERS, Contender, links_for
from jax_custom_ar._measure.ranks import Ranks
from jax_custom_ar._measure.timing import Race
from jax_custom_ar._measure.workloads import Arrays, Workload, fused, unfused

Rows = Iterator[tuple[str, Race]]
_PATTERNS = ("norm", "fp8", "nvfp4")
_PDL = "JAX_CUSTOM_AR_PDL"


class _WithFloat32Weight(Workload):
    def common(self) -> Arrays:
        return {name: weight.astype("float32") for name, weight in super().common().items()}


@dataclasses.dataclass(frozen=True)
class Sections:
    """The full sizes, or with `tiny` a few small ones that only show that everything runs."""

    tiny: bool = False

    def _work(self, pattern: str, world: int, rows: int, columns: int, **more: Any) -> Workload:
        if self.tiny:
            rows, columns = min(rows, 3), 64
        return Workload(pattern, world, rows, columns, **more)

    def _links(self, work: Workload, most: int) -> int:
        return 2 if self.tiny else links_for(work, most)

    def _ours(self, work: Workload, strategy: str = "auto", **more: Any) -> Contender:
        return Contender(work, fused(work, strategy), self._links(work, 64), **more)

    def _xla(self, work: Workload, strategy: str | None = None) -> Contender:
        return Contender(
            work, unfused(work, strategy), self._links(work, 64 if work.rows <= 16 else 20)
        )

    def _row(
        self, contenders: dict[str, Contender], note: str = "", host_clock: bool = False
    ) -> tuple[str, Race]:
        work = next(iter(contenders.values())).work
        label = f"{note or work.pattern} W={work.world} {work.rows}x{work.columns}"
        return label, Race(Ranks(work.world), contenders, host_clock)

    def first(self) -> Rows:
        """Ours against XLA's norm, which follows our plain one-shot if W > 1. Under 1 passes."""
        for world, rows in ((2, 1), (8, 1), (1, 1), (1, 128), (1, 8192)):
            work = self._work("norm", world, rows, 8192)
            yield self._row(
                {"ours": self._ours(work, "one_shot"), "xla": self._xla(work, "one_shot")}
            )

    def fusion_cost(self) -> Rows:
        """Fused one-shot against our plain one-shot. The target is at most 1 us more on average."""
        shapes = ((2, 1), (2, 16), (4, 1), (4, 8), (8, 1), (8, 4))
        for columns, (world, rows) in itertools.product((8192, 4096), shapes):
            patterns = {"norm": "norm", "plain": "sum", "fp8": "fp8"}
            works = {k: self._work(p, world, rows, columns) for k, p in patterns.items()}
            yield self._row({k: self._ours(w, "one_shot") for k, w in works.items()}, "one_shot")

    def bandwidth(self) -> Rows:
        """A device copy of as many bytes against rms_norm. The target is a ratio of 0.85."""
        for rows, columns, pattern in itertools.product((4096, 8192), (8192, 4096), _PATTERNS):
            work = self._work(pattern, 1, rows, columns)
            copy = yardsticks.device_copy(work, self._links(work, 64))
            race = Race(Ranks(1), {"copy": copy, "ours": self._ours(work)})
            megabytes = yardsticks.moved_bytes(work) / 1e6
            yield f"{pattern} {work.rows}x{work.columns} {megabytes:.0f}MB", race

    def xla(self) -> Rows:
        """rms_norm against XLA's code. The targets are at most 1, and 0.5 for NVFP4."""
        shapes = [*itertools.product((1, 16, 128, 1024, 8192), (8192, 4096))]
        shapes += [(7, 2880), (333, 5120), (2049, 7168)]
        for pattern, (rows, columns) in itertools.product(_PATTERNS, shapes):
            work = self._work(pattern, 1, rows, columns)
            yield self._row({"ours": self._ours(work), "xla": self._xla(work)})

    def narrow(self) -> Rows:
        """rms_norm of short rows against XLA's code. The target is at most 1."""
        shapes = [*itertools.product((1, 32, 4096, 65536), (64, 128, 512))]
        shapes += [(8192, 96), (8192, 256)]
        return self._with_either_weight(shapes)

    def wide(self) -> Rows:
        """rms_norm of long rows against XLA's code. The target is at most 1."""
        shapes = [*itertools.product((1, 300, 8192), (1024, 3584, 16384)), (65536, 1024)]
        return self._with_either_weight(shapes)

    def _with_either_weight(self, shapes: list[tuple[int, int]]) -> Rows:
        for rows, columns in shapes:
            usual = self._work("norm", 1, rows, columns)
            works = {"bfloat16": usual, "float32": _WithFloat32Weight(**vars(usual))}
            for dtype, work in works.items():
                # A call of a µs or two is lost in the host's jitter unless its chain is long.
                links = self._links(work, 256 if work.nbytes <= 4 << 20 else 20)
                steps = {"ours": fused(work, "auto"), "xla": unfused(work, None)}
                contenders = {name: Contender(work, step, links) for name, step in steps.items()}
                yield self._row(contenders, f"{dtype} weight")

    def host(self) -> Rows:
        """A call without command buffers against an empty kernel. The target is 2 us more."""
        for world in (1, 2):
            work = self._work("norm", world, 1, 1024)
            ours = self._ours(work, "one_shot", options=NO_COMMAND_BUFFERS)
            empty = yardsticks.empty_kernel(work, ours.links)
            yield self._row({"ours": ours, "empty": empty}, host_clock=True)

    def pdl(self) -> Rows:
        """Programmatic dependent launch on against off, in a graph and on a stream."""
        launches = {"graph": {}, "stream": NO_COMMAND_BUFFERS}
        for (note, options), world in itertools.product(launches.items(), (1, 2, 8)):
            work = self._work("norm", world, 1, 8192)
            contenders = {
                name: self._ours(work, "one_shot", options=options, environment={_PDL: name})
                for name in ("on", "off")
            }
            yield self._row(contenders, note)

    def experts(self) -> Rows:
        """XLA's sum of 8 experts and then our call, against one call. The target is 1.3."""
        sizes = (1, 2, 4, 8, 16, 32, 64, 128)
        for source, rows in itertools.product(("expert_sum", "expert_gather"), sizes):
            work = self._work("norm", 2, rows, 7168, source=source)
            # Long chains, because the two differ by less than the host's jitter in a short one.
            contenders = {
                name: Contender(work, fused(work, xla_source=apart), self._links(work, 192))
                for name, apart in (("xla_first", True), ("ours", False))
            }
            yield self._row(contenders, source)

    def family(self) -> Rows:
        """Each variant against the plain fused norm, by one-shot at m=4 and two-shot at m=512."""
        variants: list[tuple[str, int, str, dict[str, Any]]] = [
            ("sandwich", 4, "one_shot", {"sandwich": True}),
            ("float32_residual", 4, "one_shot", {"float32_residual": True}),
            ("one_shot_pull", 4, "one_shot_pull", {}),
            ("dynamic_fp8", 4, "one_shot", {"pattern": "dynamic_fp8"}),
            ("mxfp8", 4, "one_shot", {"pattern": "mxfp8"}),
            ("multicast stand-in", 4, "multicast", {}),
            ("xla", 4, "xla", {}),
            ("sharded", 512, "two_shot", {"shard_residual": True}),
            ("sharded fp8", 512, "two_shot", {"shard_residual": True, "pattern": "fp8"}),
            ("fp8_wire", 512, "fp8_wire", {}),
            ("multicast stand-in", 512, "multicast", {}),
        ]
        for note, rows, strategy, changes in variants:
            usual = self._work("norm", 4, rows, 8192)
            work = dataclasses.replace(usual, **changes)
            contenders = {
                "variant": self._ours(work, strategy, lossy=strategy == "fp8_wire"),
                "usual": self._ours(usual, "one_shot" if rows == 4 else "two_shot"),
            }
            yield self._row(contenders, note)

    def islands(self) -> Rows:
        """The rest of the family: fp8_wire on two declared islands, against two-shot."""
        work = self._work("norm", 4, 512, 8192)
        contenders = {
            "variant": self._ours(work, "fp8_wire", lossy=True),
            "usual": self._ours(work, "two_shot"),
        }
        yield self._row(contenders, "fp8_wire islands")


NAMES: tuple[str, ...] = (
    "first",
    "fusion_cost",
    "bandwidth",
    "xla",
    "narrow",
    "wide",
    "host",
    "pdl",
)
NAMES += ("experts", "family", "islands")


def section(name: str, tiny: bool) -> Callable[[], Rows]:
    return getattr(Sections(tiny), name)
