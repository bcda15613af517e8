"""The timing core, on a made-up clock, and the benchmarks that are built on it."""

import contextlib
import json
import os
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import backward, collectives, decode_step, projection, targets
from benchmarks.layer import __main__ as layer
from jax_custom_ar._measure import chains, other_calls, timing
from jax_custom_ar._measure.chains import Contender
from jax_custom_ar._measure.ranks import Ranks
from jax_custom_ar._measure.workloads import Workload, WrongResult, fused, run_once, unfused

LAUNCH_US, CALL_US, LINKS = 40, 3, 8


class Device:
    """A queue whose programs cost `LAUNCH_US`, and `CALL_US` for each call in them."""

    def __init__(self, monkeypatch, delays_needed):
        self.now = self.busy_until = self.delays = 0
        self.delays_needed = delays_needed
        self.contender = Contender(Workload("norm", 1, 1, 8), None, LINKS)
        gpu = types.SimpleNamespace(platform="gpu")
        self.ranks = types.SimpleNamespace(device=gpu, mesh=None, mode="vmap")
        monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: self.now))
        monkeypatch.setattr(timing, "_mark", lambda done: done)
        monkeypatch.setattr(timing, "_delay", lambda ranks: self)

    in_place, settings = False, contextlib.nullcontext
    start = launches_per_call = exchange = lambda self: None

    def queue(self, times):
        self.delays = times

    def run(self, long, times=1):
        self.busy_until += times * (LAUNCH_US + CALL_US * (chains.SHORT + long * LINKS)) * 1e-6
        end = self.busy_until
        return types.SimpleNamespace(
            block_until_ready=lambda: setattr(self, "now", end),
            is_ready=lambda: self.delays < self.delays_needed,
        )


@pytest.mark.parametrize(("delays", "clock"), [(1, "device"), (4, "device"), (5, "host")])
def test_a_call_is_timed_without_the_launch(monkeypatch, delays, clock):
    watch = timing._Stopwatch(Device(monkeypatch, delays), host_clock=False)
    for _ in range(3):
        watch.sample()
    assert watch.timing(3).us == pytest.approx(CALL_US)
    assert watch.timing(3).clock == clock


def test_on_a_mesh_psum_is_not_charged_for_its_input(monkeypatch):
    def timed(watch, rounds):
        return timing.Timing(7 if watch.in_place else 2, 0, 0, "host", {}, None)

    monkeypatch.setattr(timing._Stopwatch, "timing", timed)
    work = Workload("sum", 2, 2, 32)
    steps = {"ours": fused(work, "one_shot"), "psum": unfused(work), "xla": fused(work, "xla")}
    race = timing.Race(Ranks.on_devices(2), {k: Contender(work, s, 1) for k, s in steps.items()})
    (outcome,) = timing.measure([race], rounds=1)
    assert {k: t.us for k, t in outcome.timings.items()} == {"ours": 2, "psum": 5, "xla": 5}


@pytest.mark.parametrize("kind", ["vmap", "mesh"])
def test_runs_queue_behind_a_delay_under_their_own_settings(monkeypatch, kind):
    ranks = Ranks.on_devices(2) if kind == "mesh" else Ranks(2)
    monkeypatch.delenv("JAX_CUSTOM_AR_PDL", raising=False)
    work = Workload("sum", 2, 1, 32)
    contender = Contender(work, fused(work), 2, environment={"JAX_CUSTOM_AR_PDL": "off"})
    prepared = timing._prepare([timing.Race(ranks, {"ours": contender})])[0]["ours"]
    prepared.start()
    with prepared.settings():
        timing._queued_seconds(prepared, 2, timing.Delay(ranks, megabytes=1), 1)
        assert os.environ["JAX_CUSTOM_AR_PDL"] == "off"
    assert "JAX_CUSTOM_AR_PDL" not in os.environ
    # The witness adds up one element of every call's result, over 6 long and 7 short runs.
    witness = np.asarray(prepared.run(long=False))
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


def test_a_failing_section_does_not_stop_the_next(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(targets.sections.Sections, "first", lambda self: 1 / 0)
    path = tmp_path / "targets.json"
    assert targets.main(["first", "host", "--tiny", "--rounds=1", f"--json={path}"]) == 1
    sections = json.loads(path.read_text())["sections"]
    assert "ZeroDivisionError" in sections["first"]["error"]
    assert [list(row["timings"]) for row in sections["host"]["rows"]] == [["ours", "empty"]] * 2


def test_every_section_has_races_with_distinct_labels():
    for name in targets.sections.NAMES:
        labels = [label for label, _ in targets.sections.section(name, tiny=False)()]
        assert len(set(labels)) == len(labels) > 0


def test_the_decode_step_compares_three_forms(tmp_path):
    path = tmp_path / "step.json"
    decode_step.main(["--tiny", "--layers=1", "--world=2", "--rounds=1", f"--json={path}"])
    forms = json.loads(path.read_text())["forms"]
    assert list(forms) == list(decode_step.FORMS)
    assert forms["psum, XLA's norm"]["launches"]["all-reduce"] == 2
    assert forms["fused"]["launches"]["all-reduce"] == 2  # which is what `auto` is off GPUs


@pytest.mark.parametrize(
    ("module", "forms", "ours", "more"),
    [
        (backward, backward.NORMS, "ours", []),
        (layer, layer.forms.FORMS, layer.EXCHANGE_INSIDE, ["--overlap"]),
    ],
    ids=["backward", "layer"],
)
def test_whole_programs_are_checked_before_they_are_timed(
    module, forms, ours, more, tmp_path, monkeypatch
):
    path, words = tmp_path / "times.json", ["--tiny", "--rows=2", "--rounds=1"]
    module.main([*words, *more, f"--json={path}"])
    (case,) = json.loads(path.read_text())["cases"]
    assert list(case["times"]) == list(forms)

    right = forms[ours]
    monkeypatch.setitem(forms, ours, lambda *args: jax.tree.map(jnp.negative, right(*args)))
    with pytest.raises(WrongResult, match="off by"):
        module.main(words)


def test_the_other_calls_are_timed_in_a_process_for_each_rank(tmp_path, capsys):
    path, words = (
        tmp_path / "times.json",
        "--tiny --rounds 1 --worlds 2 --calls rms_norm_all_gather",
    )
    assert collectives.main([*words.split(), f"--json={path}"]) == 0
    (case,) = json.loads(path.read_text())["cases"]
    assert list(case["times"]) == ["ours", "XLA"]
    assert "rms_norm_all_gather / XLA: geometric mean" in capsys.readouterr().out


def test_another_calls_wrong_result_is_found():
    pair = other_calls.PAIRS["all_gather"]
    arrays = {"share": other_calls.inputs(2, 4, 64)["share"]}
    with pytest.raises(WrongResult, match="off by"):
        other_calls.check(Ranks.on_devices(2), lambda a: pair.ours(a)[::-1], pair.xla, arrays)


def test_the_projection_labels_every_figure(tmp_path, capsys):
    projection.main([f"--plot={tmp_path / 'projection.png'}"])
    rows = capsys.readouterr().out.split("\n\n")[0].splitlines()[1:]
    assert {row.split(":")[0] for row in rows} == {"published", "projected"}
    assert rows[0].split()[4:6] == ["3.5", "3.8"]
    assert (tmp_path / "projection.png").stat().st_size
