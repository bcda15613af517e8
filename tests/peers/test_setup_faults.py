"""Known ways for connecting, closing and reconnecting to go wrong.

Unless a test says otherwise there are 4 ranks, rank r holds r + 1 in bfloat16, and the sum is 10.
"""

import collections
import os
import re
import sys
import tomllib
import types

import jax
import jaxlib
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from packaging.requirements import Requirement

import jax_custom_ar as car
from jax_custom_ar._base import _native
from jax_custom_ar._peers import _driver, _nvml, _peer_memory, _setup
from tests import launch, scenarios
from tests.support import fake_nvml, routes, ways
from tests.support.oracle import BF16, F32, f32
from tests.support.routes import KERNELS, ON_KERNELS, SEPARATE_RANKS, assert_all, holding
from tests.support.ways import AXIS

STRATEGIES = ("one_shot", "one_shot_pull", "two_shot", "multicast", "fp8_wire")
SMALL = {"workspace_bytes": 2 << 20}
FAKE_GPUS = pytest.mark.needs(kernels="emulated", ranks="devices")
pytestmark = pytest.mark.filterwarnings("ignore::jax_custom_ar.FallbackWarning")


def inputs(way, world=4):
    return holding(range(1, world + 1), (4, 4096 if way.kernels == "cuda" else 256))


def summing(strategy="one_shot"):
    """A new function each time, so that JAX lowers it anew."""
    return lambda x: car.all_reduce(x, AXIS, strategy=strategy)


@SEPARATE_RANKS
def test_each_axis_of_a_mesh_has_workspaces_of_its_own(ranks):
    mesh = Mesh(routes.connect(ranks).mesh.devices.reshape(2, 2), ("a", "b"))
    held = np.kron([[1, 2], [4, 8]], np.ones((4, 256))).astype(BF16)
    x = jax.make_array_from_callback(held.shape, NamedSharding(mesh, P("a", "b")), held.__getitem__)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("a", "b"), out_specs=P("a", "b"))
    def both(x):
        sums = []
        for strategy in STRATEGIES:
            sums.append([car.all_reduce(x, axis, strategy=strategy) for axis in ("b", "a")])
            x += 0 * sum(sums[-1])  # XLA's CPU runtime would run independent calls at once.
        return sums

    options = routes.CONNECT_OPTIONS | {"timeout": ways.TIMEOUT}
    with car.connect(mesh, "a", **options) as down, car.connect(mesh, "b", **options) as across:
        before = down.epochs(), across.epochs()
        for sums in both(x):
            for got, want in zip(sums, ([[3, 3], [12, 12]], [[5, 10], [5, 10]]), strict=True):
                for shard in got.addressable_shards:
                    expected = np.kron(want, np.ones((4, 256)))[shard.index]
                    np.testing.assert_array_equal(f32(shard.data), expected)
        for connection, earlier in zip((down, across), before, strict=True):
            assert {n - earlier[rank] for rank, n in connection.epochs().items()} == {5}


def show_gpus(monkeypatch, node, visible):
    """Makes device i the GPU `visible[i]` of a fake NVML, as CUDA_VISIBLE_DEVICES would."""
    driver, describe = _driver.get(), _driver.get().gpu

    def gpu(device):
        return _driver.Gpu(**vars(describe(device)) | {"uuid": node.uuid(visible[device.id])})

    monkeypatch.setattr(driver, "gpu", gpu)
    monkeypatch.setattr(_nvml, "describe", lambda uuid, **_: node.describe(uuid))


@FAKE_GPUS
@pytest.mark.parametrize(("visible", "link"), [((3, 1), "pcie"), ((3, 2), "nvlink")])
def test_gpus_are_known_by_uuid_whatever_their_order(ranks, way, monkeypatch, visible, link):
    node, group = fake_nvml.bridged_pairs(), ranks(2, **SMALL).moved((1, 0))
    show_gpus(monkeypatch, node, visible)
    with car.connect(group.mesh, AXIS, **SMALL) as group.connection:
        assert [gpu.uuid for gpu in group.connection.gpus] == [node.uuid(i) for i in visible[::-1]]
        assert group.connection.topology.link == link
        with group.kernels_ran():
            assert_all(group.run(summing(), [inputs(way, 2)]), 3)


@pytest.mark.needs(kernels="cuda")
def test_nvml_knows_the_uuid_that_cuda_gives(ranks):
    for gpu in routes.connect(ranks).connection.gpus:
        assert re.fullmatch(r"GPU-[0-9a-f-]{36}", gpu.uuid)
        assert not [note for note in gpu.notes if gpu.uuid in note]


_SILENT = ("nvmlDeviceGetP2PStatus", "nvmlDeviceGetNvLinkState", "nvmlDeviceGetFieldValues")


@FAKE_GPUS
@pytest.mark.parametrize(
    ("mig", "refused", "reason"),
    [
        (True, (), "runs on a MIG instance"),
        (False, None, "NVML is not available"),
        (False, _SILENT, 'NVML answers "not supported"'),
    ],
    ids=["mig", "no_nvml", "not_supported"],
)
def test_what_nvml_cannot_promise_has_a_stated_reason(way, monkeypatch, mig, refused, reason):
    refuse = dict.fromkeys(refused or (), fake_nvml.UNSUPPORTED)
    show_gpus(monkeypatch, fake_nvml.Node([fake_nvml.Gpu(mig=mig)] * 4, refuse=refuse), range(4))
    if refused is None:
        monkeypatch.setitem(sys.modules, "pynvml", None)
    group = ways.Ranks(way, 4, **SMALL)
    with group.connection:
        plan = car.explain(inputs(way)[0], group.mesh, AXIS)
        assert reason in plan.reason and (mig or reason in plan.warning)
        assert bool(group.connection.epochs()) != mig
        assert_all(group.run(summing(), [inputs(way)]), 10)


def break_mapping(monkeypatch, fault):
    """Spoils how one process sees rank 0's workspace, while the driver reports peer access."""
    if jax.process_index() != min(1, jax.process_count() - 1):
        return
    map_slot = _peer_memory.Workspace._map

    def broken(workspace, slot, memory):
        if slot == 0 and fault == "import":
            raise _driver.DriverError("cuMemImportFromShareableHandle failed with an error")
        if slot == 0 and 0 in workspace.local:
            memory = workspace._memory[1]  # In one process nothing can be lost, only misdirected.
        elif slot == 0:
            decoy = _driver.get().allocate(workspace.local[1], workspace._size, False)
            memory = workspace._hold(decoy)
        map_slot(workspace, slot, memory)

    monkeypatch.setattr(_peer_memory.Workspace, "_map", broken)


@pytest.mark.needs(kernels=KERNELS, collectives=True, world=2)
@pytest.mark.parametrize(
    ("fault", "reason"),
    [("import", "rank 0's memory could not be mapped"), ("write", "a test exchange failed")],
)
def test_broken_peer_access_makes_every_rank_fall_back(ranks, way, monkeypatch, fault, reason):
    world = 4 if way.holds(4) else 2
    ranks(world, **SMALL)
    monkeypatch.setattr(_setup, "_PROOF_SECONDS", 0.3)
    break_mapping(monkeypatch, fault)
    with pytest.warns(car.FallbackWarning, match=f"all ranks fall back .*{reason}"):
        group = ways.Ranks(way, world, **SMALL)
    with group.connection:
        assert reason in group.connection.topology.reason and not group.connection.epochs()
        sums = group.run(lambda x: [summing(s)(x) for s in STRATEGIES], [inputs(way, world)])
        assert_all(sums, sum(range(world + 1)))


@pytest.mark.needs(kernels=KERNELS, ranks=("vmap", "devices"))
def test_running_out_of_memory_says_how_much_was_needed(ranks, way, monkeypatch):
    group = ranks(4, **SMALL)
    arguments = group.put([inputs(way)])
    earlier = group.jit(summing()).lower(*arguments).compile()

    def refuse(gpu, size, fabric):
        raise _driver.DriverError("cuMemCreate failed with CUDA_ERROR_OUT_OF_MEMORY")

    monkeypatch.setattr(_driver.get(), "allocate", refuse)
    message = "could not allocate its 128 MiB workspace .*XLA_PYTHON_CLIENT_MEM_FRACTION"
    with pytest.warns(car.FallbackWarning, match=message):
        connection = ways.Ranks(way, 4, workspace_bytes=None).connection
    with connection, pytest.raises(routes.CALL_FAILED, match=f"{message}.*recompile"):
        group.fetch(earlier(*arguments))


@pytest.mark.needs(kernels="cuda", ranks="vmap")
@pytest.mark.parametrize("allocator", ["bfc", "platform", "cuda_async", "vmm"])
def test_any_allocator_of_xla_will_do(way, allocator):
    variables = {"XLA_PYTHON_CLIENT_ALLOCATOR": allocator, "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.02"}
    scenarios.run(way, "stored_programs", "compile", variables=variables)


@ON_KERNELS
def test_connecting_again_and_again_leaks_nothing(ranks, way, monkeypatch):
    group = ranks(4, **SMALL)
    program, arguments = group.jit(summing()), group.put([inputs(way)])
    assert_all(group.fetch(program(*arguments)), 10)
    rounds = 100 if routes.is_fast(group) else 10
    group.connection.close()
    driver, calls = _driver.get(), collections.Counter()
    for name in ("reserve", "allocate", "adopt", "release", "map", "unmap"):
        original = getattr(driver, name)

        def counted(*arguments, name=name, call=original):
            calls[name] += 1
            return call(*arguments)

        monkeypatch.setattr(driver, name, counted)

    descriptors = len(os.listdir("/proc/self/fd"))
    for _ in range(rounds):
        with ways.Ranks(way, 4, **SMALL).connection:
            assert_all(group.fetch(program(*arguments)), 10)
    assert calls["allocate"] + calls["adopt"] == calls["release"] == 4 * rounds
    assert calls["map"] == calls["unmap"] == 4 * rounds
    assert calls["reserve"] == 0, "the workspaces have moved"
    assert len(os.listdir("/proc/self/fd")) - descriptors < rounds // 2


@ON_KERNELS
@pytest.mark.parametrize("recorded", [False, pytest.param(True, marks=routes.ON_GPU)])
def test_a_compiled_function_outlives_its_connection(ranks, way, recorded):
    group = ranks(4, **SMALL)
    options = {"compiler_options": routes.RECORD_EVERYTHING} if recorded else {}
    program, arguments = group.jit(summing(), **options), group.put([inputs(way)])
    native = routes.workspace(group).native
    before = native.recorded_calls
    for _ in range(3):
        assert_all(group.fetch(program(*arguments)), 10)
    assert (native.recorded_calls > before) == recorded

    group.connection.close()
    with pytest.raises(routes.CALL_FAILED, match=r"is closed; call jax_custom_ar\.connect"):
        group.fetch(program(*arguments))
    with ranks(4, **SMALL).kernels_ran():
        assert_all(group.fetch(program(*arguments)), 10)

    # A workspace of another size is at other addresses, which a recorded graph cannot follow.
    larger = ranks(4, workspace_bytes=4 << 20)
    if recorded:
        with pytest.raises(routes.CALL_FAILED, match="recorded a command buffer for a connection"):
            group.fetch(program(*arguments))
    else:
        with larger.kernels_ran():
            assert_all(group.fetch(program(*arguments)), 10)


# In rank order these add up to 1, and in the orders below to something else.
ORDERED = holding((2**24, 1, -(2**24), 1), (4, 256), F32)
OTHER_MESHES = pytest.mark.parametrize(
    "order",
    [
        pytest.param((0, 2, 1, 3), id="permuted"),
        pytest.param((1, 2, 3, 4), id="shifted", marks=pytest.mark.needs(world=8)),
        pytest.param((4, 5, 6, 7), id="disjoint", marks=pytest.mark.needs(world=8)),
    ],
)


@SEPARATE_RANKS
@OTHER_MESHES
def test_one_function_runs_on_two_meshes_in_turn(ranks, order):
    first, fn = ranks(4, **SMALL), summing()
    second = first.moved(order)
    with car.connect(second.mesh, AXIS, timeout=ways.TIMEOUT, **SMALL) as second.connection:
        programs = [(group, group.compile(fn)) for group in (first, second)]
        for group, program in programs * 2:
            with group.kernels_ran():
                assert_all(program([ORDERED]), 1)


@SEPARATE_RANKS
@OTHER_MESHES
def test_a_program_on_a_mesh_that_is_not_connected_is_refused(ranks, order):
    first = ranks(4, **SMALL)
    second = first.moved(order)
    # An abstract mesh has no devices, so lowering cannot connect them.
    program = jax.jit(ways.over_ranks(summing(), first.mesh.abstract_mesh, 4))
    assert_all(first.fetch(program(*first.put([ORDERED]))), 1)
    routes.set_timeout(first, 2.0)

    clear = r"devices are in another order than the connected one|call jax_custom_ar\.connect"
    with pytest.raises((car.CollectiveError, *routes.CALL_FAILED), match=clear):
        assert np.isnan(f32(second.fetch(program(*second.put([ORDERED]))))).all()
        first.connection.check()

    routes.rendezvous(first)
    routes.discard(first)
    with car.connect(second.mesh, AXIS, timeout=ways.TIMEOUT, **SMALL):
        assert_all(second.fetch(program(*second.put([ORDERED]))), 1)


@pytest.mark.parametrize("version", ["0.4.38", "0.9.9", "0.10.1", "0.10.1.dev20260101"])
def test_a_jaxlib_that_is_older_than_the_modules_headers_is_refused(monkeypatch, version):
    monkeypatch.setattr(jaxlib, "__version__", version)
    before = _native.module
    with pytest.raises(ImportError, match=f"needs jaxlib 0.10.2 or later, but {version} is"):
        _native.register(types.SimpleNamespace(JAXLIB="0.10.2"), "CUDA")
    assert _native.module is before
    for newer in ("0.10.2", "0.11.0.dev20260101", "1.0.0"):
        _native.check_jaxlib(newer, "0.10.2")


@pytest.mark.parametrize(
    ("python", "wanted"),
    [("3.11", "==0.10.2"), ("3.14", "==0.10.2"), ("3.15", "==0.11.1"), ("3.16", "")],
)
def test_every_python_builds_against_one_jaxlib(python, wanted):
    project = tomllib.loads((launch.ROOT / "pyproject.toml").read_text())
    (linux,) = project["tool"]["scikit-build"]["overrides"]
    needed = [r for r in map(Requirement, linux["build"]["requires"]) if r.name == "jaxlib"]
    taken = [str(r.specifier) for r in needed if r.marker.evaluate({"python_version": python})]
    assert taken == [wanted]
    assert "jax>=0.10.2" in project["project"]["dependencies"]
