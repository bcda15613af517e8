"""The steps of `connect`. After each, all processes go on together or fall back together."""

import contextlib
import contextvars
import dataclasses
import functools
import importlib.metadata
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import jax

from jax_custom_ar._base import _config, _native
from jax_custom_ar._base._errors import CollectiveError
from jax_custom_ar._base._nvrtc import CompilerError
from jax_custom_ar._call import _collective
from jax_custom_ar._peers import _discovery, _driver, _nvml, _switches
from jax_custom_ar._peers._driver import Shareable
from jax_custom_ar._peers._peer_memory import Geometry, Workspace
from jax_custom_ar._peers._rendezvous import Rendezvous, StepFailed
from jax_custom_ar._planner import _cost_model
from jax_custom_ar._planner._exchanges import EXCHANGES
from jax_custom_ar._planner._groups import Groups, digest
from jax_custom_ar._planner._links import LINKS
from jax_custom_ar._planner._strategies import MAX_WORLD
from jax_custom_ar._planner._topology import Topology
from jax_custom_ar._planner._tuning import Tuning

OLDEST_ARCHITECTURE = 80
PROOF_FAILED = "a test exchange failed"
_PROOF_SECONDS = 5.0
_SWITCH_SECONDS = 30.0
# Between them they store to every peer, signal it, and read from it.
UNICAST_PROOFS = ("one_shot", "one_shot_pull")
_MULTICAST = tuple(e.id for e in EXCHANGES.values() if e.needs == "multicast")


@dataclasses.dataclass(frozen=True)
class Settings:
    """The arguments of `connect`, with defaults filled in."""

    timeout: float
    workspace_bytes: int
    multiprocessors: int | None
    multicast: bool
    topology: Topology | None


@functools.cache
def version() -> str:
    try:
        return importlib.metadata.version("jax_custom_ar")
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


def why_no_kernels(device: jax.Device) -> str:
    """Why a local NVIDIA GPU cannot run our kernels, or nothing."""
    if _native.module is None:
        return _native.missing
    driver = _driver.get()
    gpu = driver.gpu(device)
    if gpu.architecture < OLDEST_ARCHITECTURE:
        return (
            f"{gpu.name} has compute capability {gpu.architecture / 10}, and the kernels need 8.0"
        )
    try:
        needed = _native.compiler.version[0]
    except CompilerError as error:
        return str(error)
    if driver.version() // 1000 < needed:
        return (
            f"the driver supports CUDA {driver.version() // 1000}, and the compiler is that of "
            f'CUDA {needed}; update the driver, or install "jax_custom_ar[cuda12]" and uninstall '
            "nvidia-cuda-nvrtc"
        )
    with driver.current(gpu):
        _native.module.add_device(gpu.ordinal)
    return ""


def multiplies(device: jax.Device) -> bool:
    """Whether a GPU that can run our kernels also has those for matmuls."""
    gpu = _driver.get().gpu(device)
    with _driver.get().current(gpu):
        return bool(_native.module.has_matmuls(gpu.ordinal))


def _with_deadline(action: Callable[..., Any]) -> Callable[..., Any]:
    """For driver calls that wait for the switch, and never return if its manager is broken."""

    def bounded(*arguments: Any) -> Any:
        outcome: Future[Any] = Future()

        def run() -> None:
            try:
                outcome.set_result(action(*arguments))
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
        try:
            return outcome.result(_SWITCH_SECONDS)
        except TimeoutError:
            raise RuntimeError(
                f"{action.__name__} did not return within {_SWITCH_SECONDS:g} s; check the fabric "
                "manager, or set NCCL_NVLS_ENABLE=0"
            ) from None

    return bounded


class Setup:
    """Connects `groups` over `devices`, which are in partition order."""

    def __init__(self, devices: Sequence[jax.Device], groups: Groups, settings: Settings) -> None:
        self._devices, self._groups, self._settings = devices, groups, settings
        self._name = digest((groups, [device.id for device in devices]))
        self._rendezvous = Rendezvous(
            self._name, [d.process_index for d in devices], settings.timeout
        )
        self._local = [p for p, d in enumerate(devices) if d.process_index == jax.process_index()]
        # By a workspace's name: its group's partition ids, and the other processes that hold them.
        self._partitions: dict[str, tuple[int, ...]] = {}
        self._peers: dict[str, set[int]] = {}
        # By partition id: what its process found out.
        self._facts: list[dict[str, Any]] = []
        self.topology = Topology(groups.world, "none")
        self.workspaces: list[Workspace] = []
        self.gpus: list[_nvml.GpuFacts] = []
        self.failure = ""

    def run(self) -> None:
        """Sets `topology` and `workspaces`, or `failure` if peers should have been reachable."""
        self._compare(self._agreed_settings())
        try:
            facts = {
                int(partition): gpu
                for found in self._rendezvous.together(self._describe).values()
                for partition, gpu in found.items()
            }
            self._facts = [facts[partition] for partition in sorted(facts)]
            self.gpus = [_nvml.GpuFacts.from_json(gpu["nvml"]) for gpu in self._facts]
            self.topology = self._with_tuning(self._find_topology())
            if self.topology.has_peers and 1 < self._groups.world <= MAX_WORLD:
                self._compare({"the kernels' compiler": str(_native.compiler)})
                self._map(self._geometry())
                self._prove(*UNICAST_PROOFS)
                self._enable_multicast()
                self._step(lambda w: w.each_rank(lambda r: self._set_timeout(w, r)))
                self._open()
        except BaseException as error:
            while self.workspaces:
                self.workspaces.pop().release()
            if not isinstance(error, StepFailed):
                raise
            self.failure = self._with_advice(str(error))
            self.topology = self.topology.without_peers(self.failure)
        if not self.workspaces and _native.module is not None:
            for partition in self._local:
                ordinal = self._devices[partition].local_hardware_id
                _native.module.refuse(self._groups.key, ordinal, self.topology.reason)

    def _agreed_settings(self) -> dict[str, Any]:
        settings = {k: repr(v) for k, v in vars(self._settings).items() if k != "timeout"}
        return settings | {
            "the library version": version(),
            "JAX_CUSTOM_AR_STRATEGY": _collective.default_strategy(),
        }

    def _compare(self, mine: dict[str, Any]) -> None:
        (first, expected), *others = self._rendezvous.exchange(mine).items()
        for process, theirs in others:
            for name in sorted(expected.keys() | theirs.keys()):
                if expected.get(name) != theirs.get(name):
                    raise CollectiveError(
                        f"{name} is {expected.get(name)} in process {first}, but "
                        f"{theirs.get(name)} in process {process}; it must be the same in all"
                    )

    def _describe(self) -> dict[int, dict[str, Any]]:
        found = {}
        for partition in self._local:
            if reason := why_no_kernels(self._devices[partition]):
                raise RuntimeError(reason)
            driver = _driver.get()
            gpu = driver.gpu(self._devices[partition])
            facts = _nvml.describe(gpu.uuid, name=gpu.name, host=socket.gethostname())
            neighbours = driver.neighbours(gpu)
            found[partition] = {
                "nvml": _discovery.completed(facts, neighbours).to_json(),
                "sees": list(neighbours),
                "switches": _switches.read(),
                "multiprocessors": gpu.multiprocessors,
                "hopper": gpu.architecture >= 90,
            }
        return found

    def _with_advice(self, problem: str) -> str:
        for group in self._groups.partitions if self._facts else ():
            seen = [self._facts[partition]["sees"] for partition in group]
            if advice := _discovery.hidden_peer([self.gpus[p] for p in group], seen):
                return f"{problem}; {advice}"
        return problem

    def _obey(self, against: Callable[[dict[str, str]], str]) -> None:
        """Fails the step if an operator's switch in any process is `against` it."""
        for device, facts in zip(self._devices, self._facts, strict=False):
            if setting := against(facts["switches"]):
                raise StepFailed(f"{setting} is set in process {device.process_index}")

    def _find_topology(self) -> Topology:
        """All groups run one program, so they share the topology of the worst connected."""
        if self._settings.topology is not None:
            return self._settings.topology
        found = [
            _discovery.discover([self.gpus[p] for p in group]) for group in self._groups.partitions
        ]
        worst = min(found, key=lambda t: (LINKS.index(t.link), not t.spans_nodes))
        if any(topology.islands != worst.islands for topology in found):
            worst = dataclasses.replace(worst, islands=())
        if worst.link == "unknown":
            worst = dataclasses.replace(worst, reason=self._with_advice(worst.reason))
        self.topology = worst
        self._obey(lambda switches: _switches.against_peers(switches, worst))
        return worst

    def _with_tuning(self, topology: Topology) -> Topology:
        path, problem = _config.tuning_path(), None
        if path and topology.tuning is None and topology.has_peers and not self._groups.stacked:
            try:
                topology = dataclasses.replace(topology, tuning=Tuning.load(path))
            except (ValueError, OSError) as error:
                problem = str(error)
        for process, theirs in self._rendezvous.exchange(problem).items():
            if theirs is not None:
                raise ValueError(problem or f"in process {process}, {theirs}")
        self._compare({"the tuning table": topology.tuning and topology.tuning.digest()})
        return topology

    def _geometry(self) -> Geometry:
        # Blocks that wait for one another must all be resident, so ranks on one GPU divide it.
        uuids = [gpu.uuid for gpu in self.gpus]
        launches = max(map(uuids.count, uuids))
        sharing = self._groups.world if self._groups.stacked else launches
        # Separate launches that wait for a late rank also leave it half of the GPU. Its matmuls may
        # need a cluster's worth of neighbouring multiprocessors, and theirs are scattered.
        sharing = max(sharing, 2 * (launches - 1))
        multiprocessors = min(gpu["multiprocessors"] for gpu in self._facts)
        if self._groups.stacked and sharing > multiprocessors:
            raise StepFailed(f"{sharing} ranks do not fit on {multiprocessors} multiprocessors")
        available = max(1, multiprocessors // sharing)
        hopper = all(gpu["hopper"] for gpu in self._facts)
        return Geometry(
            world=self._groups.world,
            size=self._settings.workspace_bytes,
            multiprocessors=min(available, self._settings.multiprocessors or available),
            clusters=hopper,
            # A kernel that starts early could take the room that another rank's launch needs.
            dependent_launch=hopper and launches == 1,
            # So could small blocks, spread over every multiprocessor: a late rank's earlier kernels
            # may need an empty one.
            blocks_each=8 if launches == 1 else 1,
            stacked=self._groups.stacked,
        )

    def _step(self, action: Callable[[Workspace], Any]) -> None:
        def run() -> None:
            for workspace in self.workspaces:
                action(workspace)

        self._rendezvous.together(run)

    def _hand_round(
        self,
        offer: Callable[[Workspace, contextlib.ExitStack], dict[str, Shareable]],
        accept: Callable[[Workspace, dict[str, Shareable]], None],
    ) -> None:
        """Gives each workspace's handles to the other processes of its group, and to no others."""
        offers: dict[int, dict[str, Shareable]] = {}
        with contextlib.ExitStack() as cleanup:

            def collect(workspace: Workspace) -> None:
                handles = offer(workspace, cleanup)
                for process in self._peers[workspace.name]:
                    offers.setdefault(process, {}).update(handles)

            self._step(collect)
            received = self._rendezvous.share(offers, cleanup)
            self._step(lambda workspace: accept(workspace, received))

    def _map(self, geometry: Geometry) -> None:
        def reserve() -> None:
            for index, group in enumerate(self._groups.partitions):
                local = {
                    rank: _driver.get().gpu(self._devices[partition])
                    for rank, partition in enumerate(group)
                    if partition in self._local
                }
                if local:
                    name = f"{self._name}/{index}"
                    processes = {self._devices[partition].process_index for partition in group}
                    self._partitions[name] = group
                    self._peers[name] = processes - {jax.process_index()}
                    fabric = self.topology.spans_nodes
                    self.workspaces.append(Workspace(name, geometry, local, fabric))

        self._rendezvous.together(reserve)
        self._hand_round(Workspace.allocate, Workspace.map_all)

    def _prove(self, *exchanges: str) -> None:
        """Sums known values with the real kernels. It fails unless every pair's writes arrive."""
        self._step(lambda w: w.each_rank(lambda _: w.native.load_proofs(exchanges)))
        self._step(lambda workspace: workspace.reset(_PROOF_SECONDS))
        for exchange in exchanges:

            def exchange_and_compare(workspace: Workspace, exchange: str = exchange) -> None:
                workspace.each_rank(lambda rank: workspace.native.start_proof(rank, exchange))
                for problem in workspace.each_rank(workspace.native.finish_proof).values():
                    if problem:
                        raise RuntimeError(f"{PROOF_FAILED}: {problem}")

            self._step(exchange_and_compare)

    def _enable_multicast(self) -> None:
        table = _cost_model.measured(self.topology)
        tuned = table is not None and any(exchange in table for exchange in _MULTICAST)
        if not (self._settings.multicast or self.topology.multicast or tuned):
            reason = "it was not asked for; pass multicast=True to connect"
            self.topology = dataclasses.replace(self.topology, multicast_reason=reason)
            return
        try:
            if len({gpu.uuid for gpu in self.gpus}) == 1:
                reason = "the ranks share a GPU, so unicast stands in for the switch"
                self._step(lambda workspace: workspace.native.set_multicast(0, True))
            else:
                reason = "its self-test passed on every rank"
                self._obey(_switches.against_multicast)
                self._hand_round(
                    _with_deadline(Workspace.create_multicast),
                    _with_deadline(Workspace.join_multicast),
                )
                self._step(_with_deadline(Workspace.bind_multicast))
                self._step(Workspace.map_multicast)
            self._prove(*_MULTICAST)
            works = True
        except StepFailed as error:
            works, reason = False, str(error)
            self._step(lambda workspace: workspace.native.set_multicast(0, False))
            self._prove(*UNICAST_PROOFS)
        self.topology = dataclasses.replace(self.topology, multicast=works, multicast_reason=reason)

    def _set_timeout(self, workspace: Workspace, rank: int) -> None:
        workspace.native.set_timeout(rank, self._settings.timeout)

    def _open(self) -> None:
        for workspace in self.workspaces:
            group = self._partitions[workspace.name]
            ranks = [0] if self._groups.stacked else workspace.local
            members = [(workspace.local[rank].ordinal, rank, group[rank]) for rank in ranks]
            workspace.native.open(self._groups.key, members)
