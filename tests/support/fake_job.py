"""A job whose processes are threads, with a fake CUDA driver under the real `cuda-bindings` types.

The driver refuses what the real one refuses or would block on. Descriptors and sockets are real.
"""

import collections
import contextlib
import contextvars
import ctypes
import dataclasses
import os
import threading
import types
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import pytest

from jax_custom_ar._base import _compat, _native
from jax_custom_ar._peers import _driver, _nvml, _peer_memory, _rendezvous, _setup, _switches
from jax_custom_ar._planner._groups import Groups

SIZE = 4 << 20
_here = threading.local()
# It follows a process into the threads that set-up starts.
_process = contextvars.ContextVar("process")


class Store:
    """`jax.distributed`'s key-value store, which counts its `requests`."""

    def __init__(self):
        self.values, self.requests, self._changed = {}, 0, threading.Condition()

    def key_value_dir_get(self, prefix):
        with self._changed:
            self.requests += 1
            return [item for item in self.values.items() if item[0].startswith(prefix)]

    def key_value_set(self, key, value, allow_overwrite):
        with self._changed:
            self.requests += 1
            self.values[key] = value
            self._changed.notify_all()

    def key_value_delete(self, key):
        with self._changed:
            self.requests += 1
            del self.values[key]

    def blocking_key_value_get(self, key, milliseconds):
        with self._changed:
            self.requests += 1
            if not self._changed.wait_for(lambda: key in self.values, milliseconds / 1000):
                raise jax.errors.JaxRuntimeError("DEADLINE_EXCEEDED")
            return self.values[key]


class _PerProcess(collections.UserDict):
    """A module's global table, of which each process has its own."""

    def __init__(self, kind):
        self._tables = collections.defaultdict(kind)

    @property
    def data(self):
        return self._tables[_process.get()]

    def __missing__(self, key):
        return self.data[key]


class Job:
    def __init__(self, patch):
        self.store = Store()
        patch.setattr(jax, "process_index", lambda: _process.get())
        patch.setattr(_compat, "key_value_store", lambda: self.store)
        patch.setattr(_rendezvous, "_rendezvous_counts", _PerProcess(collections.Counter))

    def run(self, fn, processes):
        """What `fn(process)` returns or raises in each of the processes."""

        def one(process):
            _process.set(process)
            return fn(process)

        with ThreadPoolExecutor(len(processes)) as pool:
            futures = [pool.submit(one, process) for process in processes]
        return [future.exception() or future.result() for future in futures]


@dataclasses.dataclass(eq=False)
class Memory:
    """An allocation on `device`, or a multicast object for `world` devices."""

    handle_type: int
    device: int | None = None
    world: int = 0
    joined: set = dataclasses.field(default_factory=set)
    bound: dict = dataclasses.field(default_factory=dict)
    holders: list = dataclasses.field(default_factory=list)


class Cuda:
    """`cuda.bindings.driver`. `failing` and `stuck` hold (function, process), and `log` every call.

    `visible` gives a process's devices, and `link` is what joins any two.
    """

    def __init__(self):
        self._real = pytest.importorskip("cuda.bindings.driver")
        self.log, self.failing, self.multicast = [], set(), True
        self.memories, self.mapped, self.access, self._exports = [], {}, {}, {}
        self.stuck, self.unstick = set(), threading.Event()
        self.visible, self.link = lambda process: range(4), "nvlink"
        self._lock = threading.Lock()

    def __getattr__(self, name):
        if not name.startswith("cu"):
            return getattr(self._real, name)

        def call(*arguments):
            if (name, _process.get()) in self.stuck:
                self.unstick.wait(20)
                return (self.CUresult.CUDA_ERROR_SYSTEM_NOT_READY,)
            with self._lock:
                self.log.append((name, _process.get()))
                if (name, _process.get()) in self.failing:
                    return (self.CUresult.CUDA_ERROR_NOT_PERMITTED,)
                return self.CUresult.CUDA_SUCCESS, getattr(type(self), f"_{name}")(self, *arguments)

        return call

    def _hold(self, memory):
        if memory not in self.memories:
            self.memories.append(memory)
        memory.holders.append(_process.get())
        return memory

    def _cuCtxPushCurrent(self, context):
        _here.contexts = [*getattr(_here, "contexts", ()), context]

    def _cuCtxPopCurrent(self):
        _here.contexts.pop()

    def _cuDriverGetVersion(self):
        return 13000

    def _cuDeviceGetCount(self):
        return len(self.visible(_process.get()))

    def _cuDeviceGet(self, ordinal):
        return self.visible(_process.get())[ordinal]

    def _cuDeviceGetUuid(self, device):
        return types.SimpleNamespace(bytes=uuid.UUID(int=device).bytes)

    def _cuDeviceCanAccessPeer(self, device, peer):
        assert device != peer
        return self.link != "none"

    def _cuDeviceGetP2PAttribute(self, attribute, device, peer):
        assert attribute.name == "CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED"
        return self.link == "nvlink"

    def _cuDeviceGetAttribute(self, attribute, device):
        assert attribute.name == "CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED"
        return self.multicast

    def _cuMemAddressReserve(self, size, alignment, address, flags):
        return len(self.log) << 32

    def _cuMemCreate(self, size, properties, flags):
        assert size == SIZE and _here.contexts
        return self._hold(Memory(int(properties.requestedHandleTypes), properties.location.id))

    def _cuMemExportToShareableHandle(self, memory, kind, flags):
        assert int(kind) == memory.handle_type
        if "FABRIC" in kind.name:
            handle, data = self.CUmemFabricHandle(), b"\0" + os.urandom(63)
            ctypes.memmove(handle.getPtr(), data, 64)
            self._exports[data] = memory
            return handle
        descriptor = os.memfd_create("handle")
        os.write(descriptor, data := os.urandom(16))
        self._exports[data] = memory
        return descriptor

    def _cuMemImportFromShareableHandle(self, shared, kind):
        memory = self._exports[shared if "FABRIC" in kind.name else os.pread(shared, 16, 0)]
        assert int(kind) == memory.handle_type
        return self._hold(memory)

    def _cuMemMap(self, address, size, offset, memory, flags):
        assert address not in self.mapped and _process.get() in memory.holders
        assert len(memory.bound) == memory.world, "it is mapped before every rank has bound"
        self.mapped[address] = memory

    def _cuMemSetAccess(self, address, size, grants, count):
        assert address in self.mapped and all("READWRITE" in g.flags.name for g in grants)
        self.access[address] = {grant.location.id for grant in grants[:count]}

    def _cuMemUnmap(self, address, size):
        del self.mapped[address]

    def _cuMemRelease(self, memory):
        memory.holders.remove(_process.get())

    def _cuMulticastGetGranularity(self, properties, option):
        return 2 << 20

    def _cuMulticastCreate(self, properties):
        assert properties.size == SIZE
        return self._hold(Memory(properties.handleTypes, world=properties.numDevices))

    def _cuMulticastAddDevice(self, multicast, device):
        assert _process.get() in multicast.holders and device not in multicast.joined
        multicast.joined.add(device)

    def _cuMulticastBindMem(self, multicast, offset, memory, memory_offset, size, flags):
        assert len(multicast.joined) == multicast.world, "this blocks until all have joined"
        assert memory.device in multicast.joined and (offset, memory_offset, size) == (0, 0, SIZE)
        multicast.bound[memory.device] = memory

    def _cuMulticastUnbind(self, multicast, device, offset, size):
        del multicast.bound[device]


class _Group:
    """The compiled module's group. Its self-test passes if the kernels would find their memory."""

    def __init__(self, machine, base, world, **_):
        self._machine, self._base, self._world = machine, base, world
        self.view, self.multicast, self.members, self._exchange = 0, False, None, None

    def set_multicast(self, view, enabled):
        self.view, self.multicast = view, enabled

    def start_proof(self, rank, exchange):
        self._exchange = exchange
        self._machine.cuda.log.append((exchange, _process.get()))

    def finish_proof(self, rank):
        cuda, device = self._machine.cuda, _here.contexts[-1]
        addresses = [self._base + peer * SIZE for peer in range(self._world)]
        workspaces = [cuda.mapped[address] for address in addresses]
        assert workspaces[rank].device == device and len(set(workspaces)) == self._world
        if "multicast" in self._exchange:
            assert set(cuda.mapped[self.view].bound.values()) == set(workspaces)
            addresses.append(self.view)
        assert all(device in cuda.access[address] for address in addresses)
        return "rank 2 got a wrong sum" * ((self._exchange, _process.get()) in cuda.failing)

    def open(self, key, members):
        self.members = members

    def _nothing(self, *arguments):
        pass

    load_proofs = reset = set_timeout = close = abort = _nothing


class _Compiler:
    version = (13, 0, 88)

    def __init__(self, machine):
        self._machine = machine

    def __str__(self):
        return self._machine.compilers.get(_process.get(), "NVRTC 13.0.88")


@dataclasses.dataclass(frozen=True)
class Device:
    id: int
    process_index: int
    local_hardware_id: int


class Machine(Job):
    """Four GPUs on one NVSwitch: in `processes` processes, and on one node or a node each.

    Without `nvml`, NVML says nothing about them.
    """

    def __init__(self, patch, processes, nodes=False, nvml=True):
        super().__init__(patch)
        self.cuda, self.processes = Cuda(), range(processes)
        self.compilers = {}  # by process, where not the usual one
        self.devices = [Device(i, *divmod(i, 4 // processes)) for i in range(4)]
        driver = object.__new__(_driver.Driver)
        driver._api = self.cuda
        driver.gpu = lambda d: _driver.Gpu(
            d.local_hardware_id, d.id, d.id, f"GPU-{uuid.UUID(int=d.id)}", "", 132, 90
        )
        module = types.SimpleNamespace(
            make_group=lambda base, **geometry: _Group(self, base, **geometry),
            **dict.fromkeys(("add_device", "refuse", "synchronize"), lambda *_: None),
        )

        def describe(uuid, name, host):
            host = f"node{_process.get() * nodes}"
            return _nvml.GpuFacts(
                uuid, name, host, nvswitch=nvml, clique="rack/1" if nvml else None
            )

        for name in _switches.NAMES:
            patch.delenv(name, raising=False)
        patch.setenv("NCCL_CONF_FILE", os.devnull)
        patch.setattr(_switches, "SYSTEM_FILE", Path(os.devnull))
        patch.setattr(_driver, "get", lambda: driver)
        patch.setattr(_native, "module", module)
        patch.setattr(_native, "compiler", _Compiler(self), raising=False)
        patch.setattr(_nvml, "describe", describe)
        patch.setattr(_peer_memory, "_reserved", _PerProcess(dict))

    @contextlib.contextmanager
    def connected(self, partitions=((0, 1, 2, 3),), settings=lambda process: {}):
        """Each process's `Setup` or error. Afterwards, asserts that nothing is left behind."""

        def connect(process):
            usual = _setup.Settings(20.0, SIZE, None, multicast=True, topology=None)
            mine = dataclasses.replace(usual, **settings(process))
            setup = _setup.Setup(self.devices, Groups(partitions), mine)
            setup.run()
            return setup

        def release(process):
            for workspace in getattr(setups[process], "workspaces", ()):
                workspace.release()

        descriptors = set(os.listdir("/proc/self/fd"))
        setups = self.run(connect, self.processes)
        assert set(os.listdir("/proc/self/fd")) <= descriptors, "a handle or socket is still open"
        yield setups
        assert not any(self.run(release, self.processes))
        assert not self.cuda.mapped
        assert not [memory for memory in self.cuda.memories if memory.holders or memory.bound]
