"""`demo`, `doctor` and `bench` on a CPU mesh, and the file that `bench` writes."""

import dataclasses
import json
import re
import sys
from pathlib import Path

import pytest

from jax_custom_ar._cli import demo, doctor
from jax_custom_ar._cli.main import main
from jax_custom_ar._measure import report, sweep, workloads
from jax_custom_ar._measure.results import Report

SAMPLE = Path(__file__).parents[1] / "data" / "bench_v1.json"
SMALL = "--worlds 2 --rows 3 --columns 64 --rounds 1"


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line):
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def doubled(work, strategy="auto"):
    step = workloads.fused(work, strategy)
    return lambda own, common: step(own | {"x": 2 * own["x"]}, common)


def test_demo_says_where_it_ran_and_shows_six_patterns(command):
    status, out, _ = command("demo --world 2")
    assert status == 0
    assert "a mesh of 2 CPU devices" in out
    assert len(re.findall(r"^(all-reduce|residual, ).*\de[-+]0\d", out, re.M)) == 6


def test_demo_fails_on_a_wrong_result(command, monkeypatch):
    monkeypatch.setattr(demo, "fused", doubled)
    monkeypatch.setattr(demo, "_PATTERNS", {"all-reduce": ("sum", False)})
    status, _, err = command("demo --world 2")
    assert status == 1
    assert "sum of 'all-reduce'" in err


def test_doctor_fails_with_its_self_test(command, monkeypatch):
    monkeypatch.setattr(doctor, "fused", doubled)
    monkeypatch.setattr(doctor, "STRATEGIES", ("auto",))
    status, out, _ = command("doctor --world 2")
    assert status == 1
    assert "PROBLEM: the self-test of auto failed: residual on rank 0" in out


@pytest.mark.parametrize("name", ["STRATEGY", "DISABLE", "TIMEOUT", "PDL", "TUNING"])
def test_doctor_reports_a_bad_variable(command, monkeypatch, name):
    monkeypatch.setenv(f"JAX_CUSTOM_AR_{name}", "nonsense")
    status, out, _ = command("doctor --world 2")
    assert status == 1
    assert re.search("^PROBLEM: .*nonsense", out, re.M)


def test_bench_writes_results_and_a_plot(command):
    status, out, err = command(f"bench {SMALL} --patterns nvfp4 --strategies two_shot")
    assert status == 0
    assert "[1/1] nvfp4 bfloat16[3, 64] W=2" in err
    found = Report.load("bench.json")
    assert [(r.contender, r.baseline, r.mode) for r in found.results] == [
        ("two_shot", False, "devices"),
        ("psum", True, "devices"),
    ]
    assert all(0.05 < r.error < 0.12 for r in found.results)
    assert report.table(found) in out
    assert Path("bench.png").read_bytes().startswith(b"\x89PNG")


def test_bench_does_not_time_a_wrong_result(command, monkeypatch):
    monkeypatch.setattr(sweep, "fused", doubled)
    status, out, _ = command(f"bench {SMALL} --patterns sum --baselines")
    assert status == 1
    assert "FAILED auto on sum bfloat16[3, 64] W=2: WrongResult" in out
    assert Report.load("bench.json").results == []


def test_the_stored_sample_loads_and_saves_unchanged(command):
    Report.load(SAMPLE).save("again.json")
    assert json.loads(Path("again.json").read_text()) == json.loads(SAMPLE.read_text())
    status, out, _ = command("bench --show again.json --plot again.svg")
    assert status == 0
    assert "Measured on cpu" in out
    assert "<svg" in Path("again.svg").read_text()


@pytest.mark.parametrize("shared", [False, True])
def test_the_table_gives_bandwidth_and_labelled_ratios(shared):
    sample = Report.load(SAMPLE)
    shape = {"world": 4, "rows": 1000, "columns": 1000, "shared_gpu": shared}
    ours, psum = (dataclasses.replace(r, **shape) for r in sample.results[:2])
    results = [dataclasses.replace(ours, us=10), dataclasses.replace(psum, us=40)]
    table = report.table(Report(sample.machine, results, []))
    label = r" \(shared GPU\)" if shared else ""
    assert re.search(rf"^auto .* 300\.0 +0\.25±[\d.]+{label}$", table, re.M)
    assert (sweep.SHARED_GPU in table) == shared


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:100], "not valid JSON"),
        (lambda text: "[]", "another kind of file"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "it has version 2"),
        (lambda text: text.replace('"us"', '"ms"'), r'results\[0\], "us" is missing'),
        (lambda text: text.replace('"world": 4', '"world": "4"'), "wrong type"),
        (lambda text: text.replace('"bfloat16"', '"bf16"'), "\"dtype\" is 'bf16'"),
        (lambda text: text.replace('"world": 4', '"world": 0'), "must be a count"),
        (lambda text: text.replace('"spread_us": ', '"spread_us": -'), "which no clock gave"),
    ],
)
def test_a_damaged_file_is_named_with_the_cause(tmp_path, damage, cause):
    path = tmp_path / "damaged.json"
    path.write_text(damage(SAMPLE.read_text()))
    with pytest.raises(ValueError, match=rf"damaged\.json: .*{cause}"):
        Report.load(path)


def test_a_plot_without_matplotlib_names_the_extra(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    status, _, err = command("bench --plot a.png")
    assert status == 2
    assert "jax_custom_ar[plot]" in err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bench --rows 0", "not a positive whole number"),
        ("bench --columns 100", "nvfp4 needs a multiple of 16"),
        ("bench --worlds 1", "no sum to time"),
        ("bench --worlds 2 --baselines nccl", "needs a GPU a rank"),
        ("bench --json missing/a.json", "not a folder that can be written to"),
        ("bench --json run.png", "would both go to run.png"),
        ("bench --json run.svg --plot ./run.svg", "would both go to run.svg"),
        ("bench --show run.png --plot run.png", "would overwrite the results"),
        ("bench --plot a.doc", "end its name in .png"),
        ("bench --show a.json --rows 2", "--rows would have no effect"),
        ("bench --show a.json", "a.json: it cannot be read"),
        ("demo --world 1", "at least 2 ranks"),
        ("demo --processes 2", "pass all of --coordinator"),
        ("tune --world 1", "2 GPUs or more"),
        ("tune --world 2 --rows 4 4", "at least two sizes"),
    ],
)
def test_bad_input_is_refused(command, line, message):
    status, _, err = command(line)
    assert status == 2
    assert message in err


def test_tune_needs_kernels(command):
    status, _, err = command("tune --world 2")
    assert status == 1
    assert "nothing to tune" in err
    assert not Path("tuning.json").exists()
