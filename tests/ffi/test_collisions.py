"""Programs in which two exchanges could run at once are refused, however that is asked for."""

import jax
import pytest
from jax.experimental import compute_on, xla_metadata

import jax_custom_ar as car
from tests import scenarios
from tests.support import routes
from tests.support.routes import assert_all, holding
from tests.support.ways import AXIS

pytestmark = pytest.mark.needs(kernels=routes.KERNELS, ranks=("vmap", "devices"))
MODE = "xla_gpu_command_buffer_scheduling_mode"


def total(x):
    return car.all_reduce(x, AXIS, strategy="one_shot")


def on_stream(fn):
    wrap = getattr(compute_on, "compute_on2", compute_on.compute_on)  # JAX 0.10 has both
    return wrap(fn, compute_type="gpu_stream:1", out_memory_spaces=jax.memory.Space.Device)


def annotated(fn):
    def call(x):
        with xla_metadata.set_xla_metadata(_xla_stream_annotation="1"):
            return jax.jit(fn)(x)

    return call


@pytest.mark.parametrize("mode", ["CONCURRENT", 1, "1", "CONCURRENT_REGIONS", 3], ids=repr)
def test_concurrent_scheduling_of_one_program_is_refused_before_it_runs(ranks, mode):
    group = routes.connect(ranks)
    arguments = group.put([holding()])
    for attempt in (
        lambda: group.jit(total, compiler_options={MODE: mode})(*arguments),
        lambda: group.jit(total).lower(*arguments).compile({MODE: mode}),
    ):
        with pytest.raises(
            jax.errors.JaxRuntimeError, match=r"compiler_options sets \w+=CONCURRENT\w*, which"
        ):
            attempt()


def test_other_schedules_and_programs_with_no_exchange_run(ranks):
    group = routes.connect(ranks)
    for mode in ("LHS", "SERIALIZE"):
        with group.kernels_ran():
            assert_all(group.compile(total, compiler_options={MODE: mode})([holding()]), 10)
    local = lambda x: car.rms_norm(x, eps=0.0).norm  # noqa: E731
    assert_all(group.compile(local, compiler_options={MODE: "CONCURRENT"})([holding()]), 1)


@scenarios.ONCE
def test_concurrent_scheduling_is_refused_as_xla_has_read_its_flags(way, tmp_path):
    flags = tmp_path / "flags"
    flags.write_text(f"--{MODE}=CONCURRENT")
    scenarios.run(way, "concurrent_flags", flags)


@pytest.mark.parametrize("move", [on_stream, annotated])
@pytest.mark.parametrize("exported", [False, True], ids=["traced", "exported"])
def test_an_exchange_on_another_stream_is_refused(way, ranks, move, exported):
    group = routes.connect(ranks)
    arguments = group.put([holding()])
    nested = group.jit(lambda x: jax.jit(total)(x))
    program = jax.jit(move(lambda own: nested(own, ())))
    if exported:
        stored = jax.export.export(program, disabled_checks=car.EXPORT_CHECKS)(arguments[0])
        program = jax.jit(stored.call)
    refusal = "puts an exchange of jax_custom_ar on another stream"
    if way.kernels == "cuda" and way.ranks == "devices" and move is on_stream:
        refusal += "|No ExecutionStreamId"  # XLA refuses this one before it reaches our handler.
    with pytest.raises(jax.errors.JaxRuntimeError, match=refusal):
        program.lower(arguments[0]).compile()


def test_other_work_may_go_on_another_stream(ranks):
    group = routes.connect(ranks)
    with group.kernels_ran():
        assert_all(group.run(lambda x: total(on_stream(lambda x: x + x)(x)), [holding()]), 20)
