"""Known ways for an exchange protocol to hang or mix up data, over every route.

Unless a test says otherwise there are 4 ranks, rank r holds r + 1 in bfloat16, and the sum is 10.
Where a call takes milliseconds the long tests are shortened, and the emulator's rows are narrower.
"""

import itertools
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_custom_ar as car
from jax_custom_ar._base import _native
from jax_custom_ar._measure.soak import busy
from jax_custom_ar._peers import _peer_memory
from tests import emulator, scenarios
from tests.support import oracle, routes
from tests.support.oracle import BF16, F32, f32
from tests.support.routes import (
    KERNELS,
    ON_GPU,
    ON_KERNELS,
    ONE_SHOT,
    assert_all,
    compile_for,
    holding,
)
from tests.support.ways import AXIS

# -0.0, negative subnormals, NaNs, and all ones, which means "not arrived". Then ordinary values.
AWKWARD_WORDS = (0x80000000, 0x80008000, 0x80000001, 0x80018001, 0x7FC07FC0, 0xFFC0FFC0)
AWKWARD_WORDS += (0xFFFFFFFF, 0x3F80FFFF, 0xFFFF3F80, 0x7FFF7FFF, 0x3F803F80)


def columns_for(group):
    return 4096 if group.way.kernels == "cuda" else 256


def checked_call(route, shape, step, wrong):
    """Call `step` sends r + step % 32. It waits for the count `wrong`, and adds to it."""
    want = 6 + 4 * (step % 32)
    x = jnp.full(shape, lax.axis_index(AXIS) + step % 32 + wrong, BF16)
    return wrong + jnp.sum(route.total(x, want) != want, dtype=F32)


def run_in_turn(group, programs, runs, calls):
    """Threads `(wrong,), (step,)` through the programs without waiting, and checks the end."""
    own, _ = group.put([np.zeros(group.world, F32)])
    steps = [group.put((), [np.int32(run * calls)])[1] for run in range(runs)]
    with group.kernels_ran(runs * calls):
        for step, program in zip(steps, itertools.cycle(programs)):
            own = (program(own, step),)
        assert_all(group.fetch(own), 0)


def compile_steps(group, mix, fn, **jit_options):
    arguments = group.put([np.zeros(group.world, F32)], [np.int32(0)])
    return compile_for(group, mix, fn, arguments, **jit_options)


@ON_KERNELS
@pytest.mark.exhaustive
@routes.EACH_ROUTE
def test_no_value_is_taken_for_the_mark_of_missing_data(ranks, route):
    group = routes.connect(ranks)
    route = routes.usable(group, route)
    for dtype in (F32, BF16):
        words = np.array(AWKWARD_WORDS, np.uint32)[:, None]
        x = np.stack([np.repeat(words, columns_for(group), 1).view(dtype)] * 4)
        arguments = group.put([x])
        program = compile_for(group, [route], lambda x: route.fused(x), arguments)
        with group.kernels_ran():
            out = group.fetch(program(*arguments))
        with np.errstate(all="ignore"):
            want = f32((4 * f32(x[0])).astype(dtype))
        bad_rows = np.isnan(want).any(1)
        assert (np.isnan(f32(out.norm)).all(2) == bad_rows).all()
        if "fp8" in route.exchange:
            want[bad_rows] = np.nan  # A NaN spoils the scale of its block.
        if route.sharded:
            want = oracle.split_rows(want, 4)[group.local_ranks]
        got = f32(out.residual)
        # Subnormals may be flushed, and FP8 scales round in float32.
        rounding = 1e-6 if "fp8" in route.exchange else 0
        np.testing.assert_allclose(got, np.broadcast_to(want, got.shape), rounding, 2.0**-126)


@ON_KERNELS
def test_no_stale_data_as_sizes_and_routes_change_and_a_rank_lags(ranks):
    group = routes.connect(ranks)
    most = 128 if group.way.kernels == "cuda" else 12

    def thirty_calls(mix):
        def fn(wrong, step):
            for i in range(30):
                if i % 7 == 0:
                    wrong = busy(wrong, jnp.where(lax.axis_index(AXIS) == 2, 20, 0))
                shape = ((most, 1, 1, 1, most, 3)[i % 6], columns_for(group))
                wrong = checked_call(mix[(i + i // 6) % 6], shape, step + i, wrong)
            return wrong

        return compile_steps(group, mix, fn)

    programs = [thirty_calls(mix) for mix in routes.mixes(group)]
    run_in_turn(group, programs, 20 if routes.is_fast(group) else 2, 30)


@ON_GPU
@pytest.mark.parametrize(
    "chosen",
    [(0,), (6,), (1, 2), (7, 8), (3, 4, 0), (9, 5, 6), (10, 11, 6)],
    ids=lambda c: f"routes{c}",
)
def test_replayed_command_buffers_advance_the_protocol(ranks, chosen):
    group = routes.connect(ranks)
    mix = [routes.usable(group, routes.ROUTES[i]) for i in chosen]

    def fn(wrong, step):
        for i, route in enumerate(mix):
            wrong = checked_call(route, ((128, 1, 3)[i], 4096), step + i, wrong)
        return wrong

    program = compile_steps(group, mix, fn, compiler_options=routes.RECORD_EVERYTHING)
    native, replays = routes.workspace(group).native, 100 if routes.is_fast(group) else 10
    recorded, handled = native.recorded_calls, native.handled_calls
    # XLA records again when a buffer moves, so these runs keep theirs where they are.
    own, _ = group.put([np.zeros(4, F32)])
    with group.kernels_ran(replays * len(mix)):
        for run in range(replays):
            assert_all(group.fetch(program(own, group.put((), [np.int32(run)])[1])), 0)
    launchers = 1 if group.mesh is None else len(group.local_ranks)
    assert native.recorded_calls - recorded == launchers * len(mix), "XLA recorded no graph"
    assert native.handled_calls - handled < launchers * len(mix) * replays, "it replayed none"


@ON_KERNELS
@pytest.mark.parametrize("mix", [0, 1])
def test_consumers_see_every_byte_of_large_changing_calls(ranks, way, mix):
    group = routes.connect(ranks, workspace_bytes=(96 if way.kernels == "cuda" else 8) << 20)
    mix = routes.mixes(group)[mix]
    shape = (1024, 4096) if group.way.kernels == "cuda" else (12, 256)

    def fn(wrong, step):
        for i, route in enumerate(mix):
            want = 6 + 4 * ((step + i) % 32)
            x = jnp.full(shape, lax.axis_index(AXIS) + (step + i) % 32 + wrong, BF16)
            total = route.total(x, want)
            # Our own kernel may start early, under programmatic dependent launch.
            doubled = car.rms_norm(total, residual=total).residual
            wrong += jnp.sum((doubled != 2 * want) | (total != want), dtype=F32)
        return wrong

    run_in_turn(group, [compile_steps(group, mix, fn)], 64 if routes.is_fast(group) else 1, 5)


@ON_KERNELS
@pytest.mark.exhaustive
@pytest.mark.parametrize("mix", [0, 1])
def test_the_epoch_wraps(ranks, monkeypatch, mix):
    group = routes.connect(ranks)
    mix = routes.mixes(group)[mix]
    shape = (4, columns_for(group))

    def eight_calls(route):
        def fn(wrong, step):
            return lax.fori_loop(0, 8, lambda i, w: checked_call(route, shape, step + i, w), wrong)

        return compile_steps(group, [route], fn)

    programs = [eight_calls(route) for route in mix]
    # Headers hold 32 bits of the epoch, flags 40 and the counter 48.
    limits = (31, 32, 40, 48) if routes.is_fast(group) else (31, 32)
    for bits, program in itertools.product(limits, programs):
        monkeypatch.setattr(_peer_memory, "FIRST_EPOCH", 2**bits - 3)
        routes.rendezvous(group)
        routes.workspace(group).reset(20.0)
        routes.rendezvous(group)
        run_in_turn(group, [program], 1, 8)
        assert set(group.connection.epochs().values()) == {(2**bits + 5) % 2**48}


@ON_GPU
@pytest.mark.parametrize("recorded", [False, True], ids=["launched", "recorded"])
def test_independent_calls_in_one_program_take_turns(ranks, recorded):
    group = routes.connect(ranks)
    options = routes.RECORD_EVERYTHING if recorded else {"xla_gpu_enable_command_buffer": ""}
    for mix in routes.mixes(group):

        def fn(x, y, mix=mix):
            pairs = [(route.total(x, 10), route.total(y, 100)) for route in mix]
            return pairs, lax.psum(x, AXIS) if group.way.has_collectives else None

        arguments = group.put([holding(), holding((10, 20, 30, 40))])
        program = compile_for(group, mix, fn, arguments, compiler_options=options)
        for _ in range(3):
            with group.kernels_ran(2 * len(set(mix))):
                pairs, by_xla = group.fetch(program(*arguments))
            assert_all([small for small, _ in pairs] + jax.tree.leaves(by_xla), 10)
            assert_all([large for _, large in pairs], 100)


@ON_GPU
def test_calls_from_two_threads_are_right_or_refused(ranks):
    group = routes.connect(ranks)
    # Processes cannot compare run ids, so there only different calls can be told apart.
    rows = 8 if group.way.ranks == "processes" else 4
    inputs = {10: holding(), 100: holding((10, 20, 30, 40), (rows, 4096))}
    inputs = {want: group.put([x]) for want, x in inputs.items()}
    program = group.jit(lambda x: car.all_reduce(x, AXIS, strategy="one_shot"))
    for want, arguments in inputs.items():
        assert_all(group.fetch(program(*arguments)), want)
    routes.set_timeout(group, 3.0)
    start = threading.Barrier(2)

    def work(want):
        start.wait()
        seen = set()
        for _ in range(50 if routes.is_fast(group) else 5):
            try:
                seen.update(map(str, np.unique(f32(group.fetch(program(*inputs[want]))))))
            except routes.CALL_FAILED as error:
                assert "CollectiveError" in str(error)
                return seen | {"nan"}
        return seen

    with ThreadPoolExecutor(2) as pool:
        small, large = pool.map(work, inputs)
    assert small <= {"10.0", "nan"} and large <= {"100.0", "nan"}
    if "nan" in small | large:
        with pytest.raises(car.CollectiveError, match=r"different orders|ranks disagree"):
            group.connection.check()
    routes.rendezvous(group)
    routes.discard(group)


@pytest.mark.needs(kernels=KERNELS, ranks="devices")
def test_devices_that_start_programs_in_opposite_orders_are_refused(ranks):
    group = routes.connect(ranks)
    native = routes.workspace(group).native
    for rank, run in itertools.product(range(4), (-11, -12)):
        native.enter_run(rank, run)
    native.enter_run(0, -13)
    native.enter_run(0, -14)
    with pytest.raises(RuntimeError, match="started them in different orders"):
        native.enter_run(1, -14)
    with pytest.raises(car.CollectiveError, match="run them from one thread, or under a lock"):
        group.connection.check()


@pytest.mark.needs(kernels="emulated", ranks="devices")
@routes.EACH_ROUTE
def test_a_call_ends_though_other_kernels_leave_room_for_few_of_its_blocks(ranks, route):
    """As when NCCL's kernel, on another stream, holds part of a GPU until our call has ended."""
    group = routes.connect(ranks)
    arguments = group.put([holding(shape=(24, 2048))])
    program = compile_for(group, [route], lambda x: route.total(x, 10), arguments)
    try:
        for rank, clusters in enumerate((0, 1, 2, 1)):
            emulator.leave_room(rank, clusters)
        for _ in range(3):
            assert_all(group.fetch(program(*arguments)), 10)
    finally:
        for rank in range(4):
            emulator.leave_room(rank, 0)


@scenarios.ONCE
def test_processes_that_swap_two_equal_calls_get_what_psum_gives_them(way):
    scenarios.run(way, "swapped_calls", processes=2)


@scenarios.ONCE
def test_processes_that_run_different_programs_are_told(way):
    scenarios.run(way, "other_programs", processes=2)


@pytest.mark.needs(kernels=KERNELS, ranks="devices")
@pytest.mark.parametrize("exported", [False, True], ids=["traced", "exported"])
def test_no_exchange_starts_until_every_device_of_the_process_is_ready(ranks, exported):
    group = routes.connect(ranks)
    arguments = group.put([holding()])
    program = group.jit(lambda x: ONE_SHOT.total(ONE_SHOT.total(x, 10), 40))
    if exported:
        stored = jax.export.export(program, disabled_checks=car.EXPORT_CHECKS)(*arguments)
        program = jax.jit(stored.call)
    text = program.lower(*arguments).compile().as_text()
    (barrier,) = re.findall(rf'(%\S+) = .*target="{_native.BARRIER_TARGET}"', text)
    calls = re.findall(rf'custom-call\((.*?)\), custom_call_target="{_native.TARGET}"', text)
    assert len(calls) == 2 and all(operands.endswith(barrier) for operands in calls)


@pytest.mark.needs(kernels=KERNELS, ranks="devices")
def test_the_devices_of_a_process_pass_a_barrier_in_every_run(ranks):
    group = routes.connect(ranks)
    program = group.compile(routes.unless_absent(ONE_SHOT))
    assert_all(program([holding()], [np.int32(-1)]), 10)
    routes.set_timeout(group, 600)
    native = routes.workspace(group).native
    handled = native.handled_calls
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(program, [holding()], [np.int32(1)])
        time.sleep(0.5)
        started = native.handled_calls - handled
        native.abort()
        running.exception()
    routes.discard(group)
    assert started == 0, "ranks went on to their exchange without rank 1"


@pytest.mark.needs(kernels="cuda", ranks="devices")
@pytest.mark.parametrize("program", ["traced", "exported"])
def test_a_device_that_is_late_to_instantiate_its_graph_holds_nobody_up(way, program):
    scenarios.run(way, "late_graph", program)


@ON_KERNELS
@pytest.mark.parametrize("mix", [0, 1])
def test_a_few_blocks_loop_over_many_rows_even_beside_a_long_matmul(ranks, mix):
    # Two multiprocessors hold four blocks of 256 threads.
    group = routes.connect(ranks, multiprocessors=2)
    mix = routes.mixes(group)[mix]
    shape = (2048 if routes.is_fast(group) else 24, columns_for(group))
    side = 4096 if group.way.kernels == "cuda" else 64

    def fn(wrong, step):
        for i, route in enumerate(mix):
            wrong = checked_call(route, shape, step + i, wrong)
        return wrong

    program = compile_steps(group, mix, fn)
    run_in_turn(group, [program], 1, 5)
    # Only rank 0's device multiplies, so its peers' blocks wait while its own cannot start.
    if 0 in group.local_ranks:
        ones = jax.device_put(np.ones((side, side), BF16))
        results = [_multiply(ones) for _ in range(50)]
    run_in_turn(group, [program], 1, 5)
    if 0 in group.local_ranks:
        assert np.asarray(results[-1]) == side


_multiply = jax.jit(lambda a: jnp.max(a @ a), compiler_options={"xla_gpu_autotune_level": 0})


@pytest.mark.needs(kernels=KERNELS, ranks="devices")
def test_the_first_call_of_a_fresh_process_survives_a_late_device(way):
    scenarios.run(way, "first_call", variables={"CUDA_MODULE_LOADING": "LAZY"})


@scenarios.ONCE
def test_the_first_call_of_a_fresh_job_survives_a_late_process(way):
    scenarios.run(way, "first_call", processes=4, variables={"CUDA_MODULE_LOADING": "LAZY"})
