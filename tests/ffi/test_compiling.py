"""When kernels are compiled, how many there are, and what a failure says."""

import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import compiler as jax_compiler

import jax_custom_ar as car
from jax_custom_ar._base import _native
from jax_custom_ar._base._nvrtc import CompilerError
from jax_custom_ar._cli.main import main
from jax_custom_ar._peers import _driver
from jax_custom_ar._rules._preview import Card, kernel_sources
from tests import launch, scenarios
from tests.support import fake_job, routes
from tests.support.cases import Case
from tests.support.oracle import BF16, F32
from tests.support.ways import AXIS

ALONE = pytest.mark.needs(kernels=routes.KERNELS, ranks="vmap")
WITH_MODULE = pytest.mark.skipif(_native.module is None, reason="the CUDA module is not built")


@pytest.fixture
def asked(monkeypatch):
    """What the handlers ask of the compiler, in order, with each kernel's columns."""
    real, events = _native.compiler, []

    class Recording:
        def start(self, source, architecture):
            events.append(("start", int(re.search(r"columns = int\((\d+)", source)[1]), source))
            real.start(source, architecture)

        def finish(self, source, architecture):
            events.append(("finish", int(re.search(r"columns = int\((\d+)", source)[1]), source))
            return real.finish(source, architecture)

    _native.module.use_compiler(Recording())
    yield events
    _native.module.use_compiler(real)


def norms(*arrays):
    return [car.rms_norm(x, eps=0.0).norm for x in arrays]


# A kernel is loaded once in a process, so each of these tests has widths that no other has.
@pytest.mark.needs(kernels="cuda", ranks="vmap")
@pytest.mark.parametrize(("exported", "first"), [(False, 1208), (True, 1304)])
def test_all_of_a_programs_kernels_start_to_compile_before_it_runs(asked, exported, first):
    widths = [first, first + 8, first + 16]
    arrays = [jnp.ones((2, width)) for width in widths]
    program = jax.jit(norms)
    if exported:
        program = jax.jit(
            jax.export.export(program, disabled_checks=car.EXPORT_CHECKS)(*arrays).call
        )
    car.rms_norm(jnp.ones((1, 64)))  # so that the library has seen the GPU
    asked.clear()
    compiled = program.lower(*arrays).compile()
    assert sorted(event[:2] for event in asked) == [("start", width) for width in widths]
    for _ in range(3):
        np.testing.assert_allclose(np.concatenate(compiled(*arrays), 1), 1, rtol=1e-6)
    assert sorted(event[:2] for event in asked[3:]) == [("finish", width) for width in widths]


@pytest.mark.needs(kernels="cuda", ranks="vmap")
def test_a_program_that_was_compiled_before_its_connection_starts_them_all_at_once(asked):
    def sums(*arrays):
        return [car.all_reduce_rms_norm(x, AXIS, strategy="one_shot").residual for x in arrays]

    arrays = [jnp.ones((11, 2, width)) for width in (1400, 1408, 1416)]
    with car.declare_topology(car.Topology(11, "nvswitch")):
        compiled = jax.jit(jax.vmap(sums, axis_name=AXIS)).lower(*arrays).compile()
    with car.connect_vmap(11):
        asked.clear()
        np.testing.assert_array_equal(np.concatenate(compiled(*arrays), 2), 11)
    assert [event[0] for event in asked if event[1] >= 1400] == ["start"] * 3 + ["finish"] * 3


@ALONE
def test_a_failed_compile_names_the_call_and_shows_the_log(monkeypatch):
    real = _native.compiler.compile
    broken = lambda source, options: real(f"#error planted\n{source}", options)  # noqa: E731
    monkeypatch.setenv("JAX_CUSTOM_AR_CACHE", "off")
    x = jnp.ones((2, 1512))
    with monkeypatch.context() as patch:
        patch.setattr(_native.compiler, "compile", broken)
        with pytest.raises(
            Exception, match=r"(?s)no kernel for rms_norm\(float32\[2,1512\]\).*planted"
        ):
            jax.block_until_ready(jax.jit(norms)(x))
    np.testing.assert_allclose(jax.jit(norms)(x)[0], 1, rtol=1e-6)


@pytest.mark.needs(kernels=routes.KERNELS, ranks="vmap", world=15)
def test_ranks_whose_compiler_fails_fall_back_together(monkeypatch):
    def fail(source, options):
        raise CompilerError("planted")

    monkeypatch.setenv("JAX_CUSTOM_AR_CACHE", "off")
    monkeypatch.setattr(_native.compiler, "compile", fail)
    with pytest.warns(car.FallbackWarning, match="self-test of one_shot: planted"):
        connection = car.connect_vmap(15, multiprocessors=1)
    with connection:
        assert not connection.topology.has_peers


@pytest.mark.skipif(sys.platform != "linux", reason="peer memory needs Linux")
def test_ranks_with_different_compilers_are_refused(monkeypatch):
    machine = fake_job.Machine(monkeypatch, 2)
    machine.compilers[1] = "NVRTC 13.2.51"
    with machine.connected() as outcomes:
        for error in outcomes:
            assert isinstance(error, car.CollectiveError)
            assert "NVRTC 13.0.88 in process 0, but NVRTC 13.2.51 in process 1" in str(error)


@WITH_MODULE
@pytest.mark.parametrize(
    "case",
    [Case("local", 1), Case("one_shot", 2), Case("two_shot", 8), Case("one_shot", norm=False)],
    ids=str,
)
@pytest.mark.parametrize("columns", [128, 8192])
def test_all_batch_sizes_share_a_few_kernels(case, columns):
    batches = [*range(1, 40), *range(40, 600, 23), 1024, 4096, 16384]
    found = set()
    for rows in batches:
        attributes = {"version": 3, "elements": rows * columns, "columns": columns * case.norm}
        attributes |= {"operands": "x", "results": "norm" if case.norm else "sum"}
        buffers = [(0, rows * columns)] * 2
        if case.world > 1:
            attributes |= {"exchange": case.via, "world": case.world, "operands": "x partition"}
            buffers.insert(1, (4, 1))
        found |= {
            *_native.module.sources_of(attributes, buffers, len(buffers) - 1, 90, 132, 1 << 27)
        }
    assert 1 <= len(found) <= 10


@WITH_MODULE
def test_compiling_leaves_signals_alone():
    command = [sys.executable, "-m", "tests.scenarios.signals"]
    scenarios.assert_passed(launch.launch(command, timeout=60))


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_CUSTOM_AR_CACHE", str(tmp_path / "kernels"))

    def store(function, *types, platform="cuda"):
        export = jax.export.export(
            jax.jit(function), platforms=[platform], disabled_checks=car.EXPORT_CHECKS
        )
        (tmp_path / "program").write_bytes(export(*types).serialize())
        return str(tmp_path / "program")

    return store


@WITH_MODULE
def test_precompile_fills_the_cache_without_a_gpu(stored, capsys):
    types = [jax.ShapeDtypeStruct((rows, 1608), BF16) for rows in (1, 2, 4096)]
    arguments = ["precompile", stored(norms, *types), "--architecture=90", "--multiprocessors=132"]
    assert main(arguments) == 0
    assert re.match(
        r"2 kernels by NVRTC \d+\.\d+\.\d+ .*kernels: 2 kernels", capsys.readouterr().out
    )


@ALONE
def test_what_precompile_makes_is_what_a_run_asks_for(asked):
    gpu = _driver.get().gpu(jax.devices()[0])
    step = jax.vmap(lambda x: car.all_reduce_rms_norm(x, AXIS, quant=car.MXFP4()), axis_name=AXIS)
    x = jnp.ones((14, 3, 1696), F32)
    with car.connect_vmap(14):
        lowered = jax.jit(step).lower(x)
        jax.block_until_ready(lowered.compile()(x))
    foreseen = kernel_sources(lowered.as_text(), Card(gpu.architecture, gpu.multiprocessors))
    assert len(foreseen) == 3 and {event[2] for event in asked} == {*foreseen}


@WITH_MODULE
@pytest.mark.parametrize(
    ("spoil", "status", "message"),
    [
        ("text", 2, "is not a serialised export"),
        ("cpu", 2, "has no kernel of ours"),
        ("old", 2, "use 80 or more"),
        ("off", 2, "no cache to fill"),
        ("unwritable", 1, "did not take the kernels"),
    ],
)
def test_precompile_says_what_is_wrong(
    stored, tmp_path, monkeypatch, capsys, spoil, status, message
):
    path = stored(norms, jnp.ones((2, 64)), platform="cpu" if spoil == "cpu" else "cuda")
    if spoil == "text":
        (tmp_path / "program").write_text("module {}")
    if spoil in ("off", "unwritable"):
        monkeypatch.setenv("JAX_CUSTOM_AR_CACHE", "off" if spoil == "off" else path)
    card = f"--architecture={75 if spoil == 'old' else 90}", "--multiprocessors=132"
    assert main(["precompile", path, *card]) == status
    assert message in capsys.readouterr().err


@ALONE
def test_jaxs_compiler_is_left_as_it_was():
    jax.jit(jax.vmap(lambda x: car.all_reduce(x, AXIS), axis_name=AXIS))(jnp.ones((2, 8)))
    code = jax_compiler.compile_or_get_cached.__code__
    assert code.co_filename == jax_compiler.__file__
