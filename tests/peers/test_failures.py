"""A dead, late or disagreeing peer: the failure is loud, never a sum, and can be recovered from."""

import functools
import re
import signal
import threading
import types

import jax
import numpy as np
import pytest
from jax import lax

import jax_custom_ar as car
from jax_custom_ar._peers import _connection
from tests import launch, scenarios
from tests.support import routes
from tests.support.cases import QUANTS
from tests.support.oracle import F32, f32
from tests.support.routes import (
    EACH_ROUTE,
    ONE_SHOT,
    ROUTES,
    SEPARATE_RANKS,
    Route,
    assert_all,
    holding,
)
from tests.support.ways import AXIS

NOBODY = np.int32(-1)


def inputs(group):
    return holding(shape=(4, 4096 if group.way.kernels == "cuda" else 256))


def assert_no_sum(group, run, message, absent=()):
    """The ranks hold NaN, unless one heard of the failure before its launch and raised instead."""
    try:
        results = group.fetch(run())
    except routes.CALL_FAILED as error:
        assert re.search(message, str(error)), error
    else:
        assert np.isnan(f32(results)[~np.isin(group.local_ranks, absent)]).all()
    routes.rendezvous(group)
    with pytest.raises(car.CollectiveError, match=message):
        group.connection.check()


@SEPARATE_RANKS
@EACH_ROUTE
def test_an_absent_rank_is_named_and_reconnecting_recovers(ranks, route):
    group = routes.connect(ranks)
    route = routes.usable(group, route)
    everyone = group.put([inputs(group)], [NOBODY])
    without_one = group.put([inputs(group)], [np.int32(1)])
    program = routes.compile_for(group, [route], routes.unless_absent(route), everyone)
    assert_all(group.fetch(program(*everyone)), 10)
    routes.set_timeout(group, 0.3 if group.way.kernels == "cuda" else 1.0)

    call = rf"\(all_reduce\w*\(bfloat16\[4,\d+\]\) by {route.exchange} in jit\S+ #\w+\) "
    # The absent process hears of the failure, but cannot know which call it has missed.
    call = "" if group.local_ranks == [1] else call
    message = rf"rank 1 did not start call \d+ {call}within the timeout"
    assert_no_sum(group, lambda: program(*without_one), message, absent=[1])
    if group.local_ranks != [1]:
        epochs = group.connection.epochs()
        with pytest.raises(routes.CALL_FAILED, match=f"CollectiveError: {message}"):
            group.fetch(program(*everyone))
        assert group.connection.epochs() == epochs, "a later call launched a kernel"

    group.connection.close()
    group = routes.connect(ranks)
    with group.kernels_ran():
        assert_all(group.fetch(program(*everyone)), 10)


@SEPARATE_RANKS
@pytest.mark.parametrize("mix", [0, 1])
def test_a_late_rank_is_waited_for(ranks, mix):
    group = routes.connect(ranks)
    arguments = group.put([inputs(group)])
    programs = []
    for route in routes.mixes(group)[mix]:

        def fn(x, route=route):
            return route.total(routes.oversleep(group, x, 2, 0.2), 10)

        programs.append(routes.compile_for(group, [route], fn, arguments))
    routes.set_timeout(group, 1.0 if routes.is_fast(group) else 5.0)
    for program in programs:
        routes.sleep_as(group, 2, 0.2)
        with group.kernels_ran():
            assert_all(group.fetch(program(*arguments)), 10)
    routes.discard(group)


@scenarios.ONCE
def test_a_killed_rank_is_named_and_the_others_go_on(way):
    *survivors, killed = scenarios.start_processes(way, "killed_rank", processes=4, grace=60)
    assert killed.returncode == -signal.SIGKILL, launch.transcript([killed])
    scenarios.assert_passed(survivors)


def check_disagreement(group, taken, first, others):
    def fn(x):
        def branch(call):
            return lambda: routes.varying(call(x).astype(F32).reshape(x.shape))

        return lax.cond(lax.axis_index(AXIS) == 0, branch(first), branch(others))

    arguments = group.put([inputs(group)])
    program = routes.compile_for(group, taken, fn, arguments)
    message = r"ranks disagree about call \d+.*: rank \d made another call"
    assert_no_sum(group, lambda: program(*arguments), message)


@SEPARATE_RANKS
@EACH_ROUTE
def test_ranks_that_disagree_about_the_shape_get_no_sum(ranks, route):
    group = routes.connect(ranks)
    route = routes.usable(group, route)
    first = functools.partial(route.total, hint=10)
    check_disagreement(group, [route], first, lambda x: first(x.reshape(8, -1)))


@SEPARATE_RANKS
@pytest.mark.parametrize(
    "other",
    [
        pytest.param(lambda x: ONE_SHOT.fused(x.astype(np.float16)).norm, id="dtype"),
        pytest.param(lambda x: ONE_SHOT.fused(x, eps=1e-5).norm, id="eps"),
        pytest.param(lambda x: ONE_SHOT.total(x, 10), id="operation"),
        pytest.param(lambda x: Route("one_shot_pull").fused(x).norm, id="strategy"),
    ],
)
def test_ranks_that_disagree_about_anything_else_get_no_sum(ranks, other):
    check_disagreement(routes.connect(ranks), [ONE_SHOT], lambda x: ONE_SHOT.fused(x).norm, other)


def _poison_cases():
    """Every format from each kind of sink, and every route."""
    sharded = Route("two_shot", sharded=True)
    pairs = [(route, name) for route in (ONE_SHOT, sharded) for name in QUANTS]
    pairs += zip(ROUTES, (*reversed(QUANTS), "fp8", "nvfp4_swizzled"), strict=True)
    return [pytest.param(*pair, id=f"{pair[0]}-{pair[1]}") for pair in dict.fromkeys(pairs)]


@pytest.mark.needs(kernels=routes.KERNELS, ranks="vmap")
@pytest.mark.parametrize(("route", "quant"), _poison_cases())
def test_a_failed_call_leaves_nan_in_every_result(ranks, route, quant):
    group, spec = routes.connect(ranks, workspace_bytes=2 << 20), QUANTS[quant]

    def fn(x):
        out = route.fused(x, quant=spec, keep_norm=True)
        return out.norm, out.residual, spec and spec.dequantize(out)

    arguments = group.put([holding(shape=(4, 256))])
    program = routes.compile_for(group, [route], fn, arguments)
    routes.put_out_of_step(group, 3, 0.01)
    for result in jax.tree.leaves(group.fetch(program(*arguments))):
        assert np.isnan(f32(result)).all()
    with pytest.raises(car.CollectiveError, match="The results since then are NaN"):
        group.connection.check()


@routes.ON_KERNELS
@pytest.mark.parametrize("told_by", ["the next call", "close", "reconnecting"])
def test_a_program_that_never_checks_is_told_once(ranks, way, told_by, recwarn):
    group = routes.connect(ranks)
    arguments = group.put([inputs(group)])
    # A replayed command buffer runs no handler, and must raise all the same.
    options = {"compiler_options": routes.RECORD_EVERYTHING} if way.kernels == "cuda" else {}
    program = group.jit(lambda x: ONE_SHOT.total(x, 10), **options)
    for _ in range(3):
        assert_all(group.fetch(program(*arguments)), 10)
    routes.put_out_of_step(group, 3, 0.3 if way.kernels == "cuda" else 1.0)
    assert np.isnan(f32(group.fetch(program(*arguments)))).all()

    message = r"rank \d did not start call \d+ \(all_reduce\(bfloat16\[4,\d+\]\) by one_shot.*\)"
    if told_by == "the next call":
        with pytest.raises(routes.CALL_FAILED, match=message):
            group.fetch(program(*arguments))
    elif told_by == "close":
        with pytest.raises(car.CollectiveError, match=message):
            group.connection.close()
    type(group)(way, 4, **routes.CONNECT_OPTIONS)
    warned = [w for w in recwarn if re.match(f"before reconnecting: {message}", str(w.message))]
    assert len(warned) == (told_by == "reconnecting")
    group = routes.connect(ranks)
    with group.kernels_ran():
        assert_all(group.fetch(program(*arguments)), 10)


@pytest.mark.needs(kernels=routes.KERNELS, ranks="devices")
def test_ctrl_c_with_no_waiting_kernel_leaves_the_connection_usable(ranks, monkeypatch):
    group = routes.connect(ranks)

    class Interrupted(threading.Event):
        def wait(self, timeout=None):
            if timeout is None:
                raise KeyboardInterrupt
            return super().wait(timeout)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stand_in = types.SimpleNamespace(Event=Interrupted, Thread=threading.Thread)
        patch.setattr(_connection, "threading", stand_in)
        group.connection.check()
    late = group.compile(lambda x: ONE_SHOT.total(routes.oversleep(group, x, 2, 0.2), 10))
    for _ in range(2):  # In the first run the devices wait for one another on the host.
        with group.kernels_ran():
            assert_all(late([inputs(group)]), 10)


@scenarios.ONCE
@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [
        ("unchecked", 1, r"rank \d did not start call \d+ \(all_reduce"),
        ("hidden", 1, r"rank \d did not start call \d+ \(all_reduce"),
        ("own_status", 7, r"rank \d did not start call \d+ \(all_reduce"),
        ("exit", 1, r"call \d+ \(all_reduce.*\) was abandoned while rank \d waited for rank \d"),
        ("check", -signal.SIGINT, r"call \d+ .* was abandoned"),
        pytest.param("block_until_ready", -signal.SIGINT, "call .* abandoned", marks=routes.ON_GPU),
    ],
    ids=["unchecked", "hidden", "own_status", "exit", "ctrl_c_in_check", "ctrl_c_in_a_wait"],
)
def test_the_end_of_a_process_stops_its_kernels_and_reports(way, ending, status, message):
    (result,) = scenarios.start_processes(way, "stuck_exit", ending)
    assert result.returncode == status, result.stdout
    assert re.search(f"jax_custom_ar.CollectiveError: {message}", result.stdout), result.stdout
    assert "the program's own exit handler ran" in result.stdout


@scenarios.ONCE
def test_a_process_that_was_told_of_its_failure_may_end_well(way):
    (result,) = scenarios.start_processes(way, "stuck_exit", "told")
    assert result.returncode == 0 and "CollectiveError" not in result.stdout, result.stdout


@routes.SEPARATE_RANKS
@pytest.mark.parametrize("world", [2, 3, 4])
def test_ranks_that_wait_on_a_shared_gpu_leave_half_of_it_to_a_late_one(ranks, world):
    """With less, a matmul whose clusters need eight neighbouring multiprocessors may not start."""
    group = ranks(world)
    workspace = group.connection._workspaces[0]
    whole = next(iter(workspace.local.values())).multiprocessors
    share = workspace.geometry.multiprocessors
    assert share == (whole // (2 * (world - 1)) if routes.on_one_gpu(group) else whole)
