"""The timing loop and its clocks, on a made-up device."""

import types

import numpy as np
import pytest

from jax_custom_ar._measure import chains, clocks, other_calls, timing
from jax_custom_ar._measure.chains import Chain
from jax_custom_ar._measure.ranks import Ranks
from jax_custom_ar._measure.workloads import Workload, WrongResult, fused, run_once, unfused

LAUNCH_US, CALL_US, LINKS = 40, 3, 8


class Device(timing.Runner):
    """A queue whose programs cost `LAUNCH_US`, and `CALL_US` for each call in them."""

    def __init__(self, monkeypatch, delays_needed, mode):
        self.now = self.busy_until = self.delays = 0
        self.delays_needed, self.holds = delays_needed, {}
        ranks = types.SimpleNamespace(device=types.SimpleNamespace(platform="gpu"), mesh=None)
        ranks.mode = mode
        monkeypatch.setattr(clocks, "time", types.SimpleNamespace(perf_counter=lambda: self.now))
        monkeypatch.setattr(clocks, "_mark", lambda done: done)
        monkeypatch.setattr(clocks, "_delay", lambda ranks: self)
        self.sample = clocks.Stopwatch(self.run, ranks, 3, LINKS, host_clock=False).sample

    def trace(self, ranks, shared):
        return self

    def queue(self, times):
        self.delays = times

    def run(self, long, times):
        self.busy_until += times * (LAUNCH_US + CALL_US * (chains.SHORT + long * LINKS)) * 1e-6
        end = self.busy_until
        return types.SimpleNamespace(
            block_until_ready=lambda: setattr(self, "now", end),
            is_ready=lambda: self.delays < self.delays_needed,
        )


def timings(ranks, work, contenders, rounds):
    (outcome,) = timing.measure([timing.Race(ranks, work.case, contenders)], rounds)
    assert not outcome.failures
    return outcome.timings


@pytest.mark.parametrize("mode", ["vmap", "processes"])
@pytest.mark.parametrize(("delays", "clock"), [(1, "device"), (4, "device"), (5, "host")])
def test_a_call_is_timed_without_the_launch(monkeypatch, delays, clock, mode):
    contenders = {"it": Device(monkeypatch, delays, mode)}
    found = timings(Ranks(1), Workload("norm", 1, 1, 8), contenders, 3)["it"]
    assert found.us == pytest.approx(CALL_US)
    assert found.clock == clock


def test_on_a_mesh_psum_is_not_charged_for_its_input(monkeypatch):
    def sample(watch):
        return {"host": 7 if watch._run.__self__.producer else 2}

    monkeypatch.setattr(clocks.Stopwatch, "sample", sample)
    work = Workload("sum", 2, 2, 32)
    steps = {"ours": fused(work, "one_shot"), "psum": unfused(work), "xla": fused(work, "xla")}
    found = timings(Ranks.on_devices(2), work, {k: Chain(work, s, 1) for k, s in steps.items()}, 1)
    assert {k: t.us for k, t in found.items()} == {"ours": 2, "psum": 5, "xla": 5}


@pytest.mark.parametrize("kind", ["vmap", "mesh"])
def test_every_run_is_queued_behind_a_delay(kind):
    ranks = Ranks.on_devices(2) if kind == "mesh" else Ranks(2)
    work = Workload("sum", 2, 1, 32)
    prepared = Chain(work, fused(work, "one_shot"), 2).trace(ranks, {})
    prepared.compile()
    prepared.start({})
    clocks._queued_seconds(prepared.run, 2, clocks.Delay(ranks, megabytes=1), 1)
    # The witness adds up one element of every call's result, over 6 long and 7 short runs.
    witness = np.asarray(prepared.run(False, 1))
    corner = float(run_once(ranks, work, fused(work))["sum"][0][0, 0])
    assert witness == pytest.approx(corner * (6 * (chains.SHORT + 2) + 7 * chains.SHORT), rel=1e-4)


@pytest.mark.parametrize("name", ["residual", "norm", "quant", "scales"])
def test_the_check_sees_one_unwritten_row_of_any_result(name):
    work = Workload("mxfp8", 2, 3, 64, keep_norm=True)
    results = run_once(Ranks(2), work, unfused(work))
    assert work.check(results, calls=1) < 0.05
    results[name][1].view(np.uint8)[-1] = 0
    with pytest.raises(WrongResult, match="on rank 1"):
        work.check(results, calls=1)


def test_another_calls_wrong_result_is_found():
    pair = other_calls.PAIRS["all_gather"]
    arrays = other_calls.inputs(2, 4, 64, pair.reads)
    with pytest.raises(WrongResult, match="off by"):
        other_calls.check(Ranks.on_devices(2), lambda a: pair.ours(a)[::-1], pair.xla, arrays)
