"""`certify`: its verdicts, what it survives, and the file that it writes."""

import getpass
import json
import re
import socket
from pathlib import Path

import numpy as np
import pytest

import jax_custom_ar as car
from jax_custom_ar._cli.main import main
from jax_custom_ar._measure import comparison, workloads
from jax_custom_ar._measure.certificate import Certificate, anonymous
from jax_custom_ar._measure.ranks import Ranks
from tests import emulator, launch, scenarios
from tests.support.ways import Way

SAMPLE = Path(__file__).parents[1] / "data" / "certificate_v1.json"


@pytest.fixture
def certify(tmp_path):
    emulator.build()

    def run(chosen, *arguments, processes=0, **variables):
        path = tmp_path / "certificate.json"
        done = scenarios.start_processes(
            Way("devices", "emulated"),
            "certify",
            *(chosen, "--quick", "--output", path, *arguments),
            processes=processes,
            timeout=600,
            variables={"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1" if processes else "2"}
            | variables,
        )
        assert path.exists(), launch.transcript(done)
        found = Certificate.load(path)
        assert {d.returncode for d in done} == {bool(found.problems)}, launch.transcript(done)
        return found, done[0].stdout, path.read_text()

    return run


def outcomes(found):
    return {step.name: step.outcome for step in found.steps}


def test_a_job_of_processes_passes_and_leaves_a_tuning_table(certify, tmp_path):
    chosen = "connect,psum,multicast_two_shot,fp8_wire_islands,auto,soak,bench,tune"
    found, printed, _ = certify(chosen, "--tuning", tmp_path / "table.json", processes=2)
    wanted = dict.fromkeys(chosen.split(","), "passed") | {"fp8_wire_islands": "unavailable"}
    assert outcomes(found) == wanted, printed
    assert "[3/8] multicast_two_shot" in printed and "The quick checks passed." in printed
    assert {result.contender for result in found.timings().results} == {"auto", "psum"}
    table = car.Tuning.load(tmp_path / "table.json")
    assert table == found.table()
    assert set(dict(table.groups[0].ladders)) == {"psum", "multicast_two_shot"}


def test_the_other_calls_run_on_the_kernels(certify):
    found, printed, _ = certify("psum,one_shot,two_shot,pipelined,other_calls,overlap")
    assert set(outcomes(found).values()) == {"passed"}, printed
    assert found.steps[-2].detail.startswith("6 cases agree")
    assert re.search(
        r"µs in turn, .* µs beside matmuls, .* µs without fuse", found.steps[-1].detail
    )


def test_it_goes_on_after_a_wrong_result_and_a_hang(certify):
    found, printed, text = certify("one_shot=wrong,one_shot_pull=hang,two_shot", "--limit", 30)
    assert list(outcomes(found).values()) == ["failed", "hung", "passed"], printed
    assert "sum on rank 0 is off by 1" in found.steps[0].detail
    assert "in sabotaged" in found.steps[1].detail, "the stack of the hang is missing"
    assert "PROBLEM: one_shot_pull hung" in printed and json.loads(text)["passed"] is False


def test_it_goes_on_after_one_process_crashes_and_names_nobody(certify):
    found, printed, text = certify(
        "connect,one_shot=crash,two_shot", processes=2, JAX_CUSTOM_AR_TIMEOUT="20"
    )
    assert list(outcomes(found).values()) == ["passed", "crashed", "passed"], printed
    assert "in process 1, its process ended with -6" in found.steps[1].detail
    assert "<user>@<node 0> lost .../x" in found.steps[1].detail
    for name in (socket.gethostname(), getpass.getuser(), str(launch.ROOT)):
        assert not re.search(rf"(?<!\w){re.escape(name)}\b", text)


def test_a_machine_on_which_no_kernel_runs_does_not_pass(tmp_path, capsys):
    assert main(["certify", "--output", str(tmp_path / "c.json")]) == 1
    assert "no kernel can run on" in capsys.readouterr().out
    assert outcomes(Certificate.load(tmp_path / "c.json")) == {"connect": "failed"}


@pytest.mark.parametrize(
    ("rank", "change", "complaint"),
    [(0, 1.0, "a row of sum is"), (1, 2**-20, "differ in their bits")],
)
def test_a_fault_in_a_row_that_numpy_does_not_sample_is_found(monkeypatch, rank, change, complaint):
    def spoilt(ranks, work, step):
        results = workloads.run_once(ranks, work, step)
        if step.__qualname__.startswith("fused"):
            results["sum"][rank][1] *= np.float32(1 + change)
        return results

    monkeypatch.setattr(comparison, "run_once", spoilt)
    ranks, work = Ranks.on_devices(2), workloads.Workload("sum", 2, 64, 64, "float32")
    assert complaint in comparison.compare(ranks, [work], "auto", False, ranks)[0]


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("gpu-7.lab.example.org:81 and GPU-8, not gpu-77", "<node 0>:81 and <node 1>, not gpu-77"),
        ("ada ran in /home/ada/env/x.py, adapted", "<user> ran in .../x.py, adapted"),
        ("--xla_dump_to=/data/lab/dump", "--xla_dump_to=.../dump"),
        ("10.2.3.4:80 and fe80::1ff:fe23:4567:890a", "<address>:80 and <address>"),
        ("GPU-0a1b2c3d-1111-2222-3333-444455556666", "<GPU>"),
        ("at 12:30:45, driver 580.95.05, 3 GB/s", "at 12:30:45, driver 580.95.05, 3 GB/s"),
    ],
)
def test_names_are_taken_out(text, wanted):
    assert anonymous(text, ["gpu-7.lab.example.org", "gpu-8", "gpu-7"], ["ada", ""]) == wanted


def test_the_stored_certificate_still_opens(tmp_path, capsys):
    assert main(["certify", "--show", str(SAMPLE), "--tuning", str(tmp_path / "t.json")]) == 0
    assert re.search(r"^two_shot +passed", capsys.readouterr().out, re.M)
    assert "one_shot" in car.Tuning.load(tmp_path / "t.json").groups[0]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "upgrade jax_custom_ar"),
        ({"steps": [{"name": "x"}]}, 'in steps[0], "outcome" is missing'),
        ({"bench": {}}, '"machine" is missing'),
        ({"tuning": {"groups": []}}, "at least one group"),
    ],
)
def test_a_damaged_certificate_gets_a_clear_error(tmp_path, capsys, change, cause):
    path = tmp_path / "c.json"
    path.write_text(json.dumps(json.loads(SAMPLE.read_text()) | change))
    assert main(["certify", "--show", str(path)]) == 2
    assert cause in capsys.readouterr().err


def test_a_run_that_was_cut_short_has_not_passed():
    found = Certificate.load(SAMPLE)
    del found.steps[-2:]
    assert found.problems == ["bench, tune did not run"]


def test_another_kind_of_file_is_not_overwritten(tmp_path, capsys):
    (path := tmp_path / "notes.json").write_text("[1]")
    assert main(["certify", "--output", str(path)]) == 2
    assert "would overwrite another file" in capsys.readouterr().err
    assert path.read_text() == "[1]"
