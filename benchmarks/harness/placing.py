"""The ways to place a benchmark's ranks: which processes to start, and how each connects."""

import contextlib
import dataclasses
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks import link
from benchmarks.harness.options import Options
from benchmarks.native import drivers
from jax_custom_ar._measure import nccl
from jax_custom_ar._measure.ranks import Ranks
from jax_custom_ar._measure.results import Setting
from jax_custom_ar._measure.timing import Case

# The tests' launcher has no annotations, and mypy would follow an import statement into it.
launcher: Any = importlib.import_module("tests.launch")
# So that a stall names its rank before the harness loses patience.
_KERNEL_SECONDS = 20


@dataclasses.dataclass(frozen=True)
class Site:
    """Connected ranks.

    Attributes:
      check: raises if one of our kernels has failed.
      driver: the module that launches the kernels, if XLA does not.
    """

    ranks: Ranks
    setting: Setting
    options: Options
    check: Callable[[], None] = lambda: None
    driver: Any = None

    @property
    def has_kernels(self) -> bool:
        return self.options.emulated or self.ranks.device.platform == "gpu"


@dataclasses.dataclass(frozen=True)
class Placing:
    """Ranks as a `vmap` axis on one device. Other placings derive from this one."""

    multicast: bool = False
    # Whether each number of ranks needs processes of its own.
    by_world = False

    def check(self, case: Case, options: Options) -> None:
        """Raises ValueError, before anything starts, if the case cannot run."""

    def launch(self, world: int, options: Options) -> dict[str, Any]:
        """The keywords of `tests.launch.launch`."""
        # With a GPU in the machine, JAX is not to fall back to the CPU.
        on_gpu = launcher.find_gpus()[0] and not options.emulated
        return {"variables": {"JAX_PLATFORMS": "cuda" if on_gpu else "cpu"}}

    @contextlib.contextmanager
    def enter(self, world: int, options: Options) -> Iterator[Site]:
        with self._connected(Ranks(world), options, multicast=self.multicast) as site:
            yield site

    @contextlib.contextmanager
    def _connected(self, ranks: Ranks, options: Options, **more: Any) -> Iterator[Site]:
        with ranks.connect(timeout=_KERNEL_SECONDS, **more) as connection:
            yield Site(ranks, Setting(*ranks.setting(connection)), options, connection.check)


Vmap = Placing


def _share_a_gpu(world: int, options: Options) -> bool:
    return 0 < launcher.find_gpus()[0] < world and not options.emulated


@dataclasses.dataclass(frozen=True)
class Devices(Placing):
    """A device for each rank, in one process. With too few GPUs, one is shown as several.

    XLA's own kernels then run, but NCCL does not: any other collective gives a wrong result.
    """

    by_world = True

    def check(self, case: Case, options: Options) -> None:
        if case.world == 1:
            raise ValueError("--worlds has 1, where nothing is summed; pass 2 or more")

    def launch(self, world: int, options: Options) -> dict[str, Any]:
        keywords = super().launch(world, options)
        keywords["variables"] |= {"JAX_NUM_CPU_DEVICES": str(world), "PJRT_NPROC": "32"}
        if _share_a_gpu(world, options):
            keywords["variables"]["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{0.7 / world:.3f}"
            flags = ["--xla_gpu_collectives_implementation=loopback"]
            keywords |= {"devices": world, "nvlink": True, "mps": True, "flags": flags}
        return keywords

    def enter(self, world: int, options: Options) -> Any:
        return self._connected(Ranks.on_devices(world), options)


@dataclasses.dataclass(frozen=True)
class Processes(Devices):
    """A process for each rank. With too few GPUs they share one under MPS, and NCCL still runs.

    Attributes:
      even: whether our kernels are held to as many multiprocessors as NCCL's.
    """

    even: bool = False

    @staticmethod
    def _multiprocessors(world: int) -> int:
        """Few enough for all the ranks on one GPU to be resident."""
        return min(16, 64 // world)

    def check(self, case: Case, options: Options) -> None:
        super().check(case, options)
        if _share_a_gpu(case.world, options) and not options.nccl:
            raise ValueError(
                f"{case.world} ranks must share a GPU, which NCCL allows from 2.30 on; pass --nccl "
                "with the libnccl.so.2 of a wheel such as nvidia-nccl-cu13==2.31.2"
            )

    def launch(self, world: int, options: Options) -> dict[str, Any]:
        variables = Placing.launch(self, world, options)["variables"]
        if options.nccl:
            variables["LD_PRELOAD"] = str(options.nccl.resolve())
        if shared := _share_a_gpu(world, options):
            variables |= nccl.SHARING | {
                "NCCL_HOSTID": "one",  # so that NCCL takes its peer-to-peer path
                "XLA_PYTHON_CLIENT_MEM_FRACTION": f"{0.7 / world:.3f}",
            }
        if shared or self.even:
            variables["NCCL_MAX_CTAS"] = str(self._multiprocessors(world))
        # Otherwise the host launches each of NCCL's collectives, and sets their pace.
        flags = ["--xla_gpu_enable_command_buffer=+COLLECTIVES"]
        return {"processes": world, "mps": shared, "variables": variables, "flags": flags}

    def enter(self, world: int, options: Options) -> Any:
        limit = self._multiprocessors(world) if self.even else None
        return self._connected(Ranks.on_devices(world), options, multiprocessors=limit)


@dataclasses.dataclass(frozen=True)
class Mirrored(Placing):
    """One rank with the whole GPU, or so many multiprocessors, behind a simulated link."""

    multiprocessors: int | None = None
    by_world = True

    def check(self, case: Case, options: Options) -> None:
        if not (options.emulated or launcher.find_gpus()[0]):
            raise ValueError("the simulated link needs a GPU, or --emulated")
        if case.world == 1 or (case.rows > case.world and case.rows % case.world):
            raise ValueError(
                f"{case} cannot be mirrored; pass 2 ranks or more, and rows that they can share"
            )

    @contextlib.contextmanager
    def enter(self, world: int, options: Options) -> Iterator[Site]:
        paced = link.Link(*options.link)
        with link.mirrored(world, paced, self.multiprocessors, _KERNEL_SECONDS) as (ranks, check):
            yield Site(ranks, Setting("mirrored", str(paced), False), options, check)


@dataclasses.dataclass(frozen=True)
class Native(Placing):
    """The ranks share one GPU, and a C++ driver launches their kernels in CUDA graphs."""

    driver: str = ""
    mode: str = "streams"

    def check(self, case: Case, options: Options) -> None:
        if options.emulated or not launcher.find_gpus()[0]:
            raise ValueError("its C++ driver needs a GPU")

    def launch(self, world: int, options: Options) -> dict[str, Any]:
        if not options.drivers:
            drivers.build(self.driver)
        return {"variables": drivers.VARIABLES}

    @contextlib.contextmanager
    def enter(self, world: int, options: Options) -> Iterator[Site]:
        setting = Setting(self.mode, "shared_gpu" if world > 1 else "none", world > 1)
        yield Site(
            Ranks(world), setting, options, driver=drivers.load(self.driver, options.drivers)
        )


@dataclasses.dataclass(frozen=True)
class Host(Placing):
    """For what runs on no device."""

    def launch(self, world: int, options: Options) -> dict[str, Any]:
        return {"variables": {"JAX_PLATFORMS": "cpu"}}

    @contextlib.contextmanager
    def enter(self, world: int, options: Options) -> Iterator[Site]:
        yield Site(Ranks(world), Setting("none", "none", False), options)
