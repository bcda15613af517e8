"""`python -m benchmarks.plain_jit`, rehearsed on CPU processes."""

import json
import os
import subprocess
import sys

import pytest

from benchmarks.plain_jit import __main__ as command
from benchmarks.plain_jit import rank
from tests import launch

TINY = ["--tiny", "--worlds=2", "--layers=1", "--steps=2", "--rounds=2"]


def run(*options):
    return subprocess.run(
        [sys.executable, "-m", "benchmarks.plain_jit", *TINY, *options],
        cwd=launch.ROOT,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    ("axes", "sizes"),
    [("automatic", {"decode": 3, "gradient": 8}), ("explicit", {"decode": 3, "prefill": 8})],
    ids=["automatic", "explicit"],
)
def test_every_form_is_checked_and_timed(axes, sizes, tmp_path):
    path = tmp_path / "result.json"
    done = run(
        "--emulated",
        "--rows=3",
        "--tokens=8",
        "--works",
        *sizes,
        f"--axes={axes}",
        f"--json={path}",
    )
    assert done.returncode == 0, done.stdout + done.stderr
    cases = json.loads(path.read_text())["cases"]
    assert {case["work"]: case["rows"] for case in cases} == sizes
    for case in cases:
        found, ours = case["collectives"], {"ours": 2}
        if case["work"] == "gradient":
            assert found["fuse"]["ours"] == 2
        else:
            assert found == {"xla": {"all-reduce": 2}, "fuse": ours, "by hand": ours}
        assert [len(samples) for samples in case["samples"].values()] == [2, 2, 2]
    assert "fuse / xla: " in done.stdout and "fuse / by hand: " in done.stdout


def test_ranks_that_overrun_are_killed():
    done = run("--timeout=1")
    assert done.returncode == 1
    assert "W = 2 failed" in done.stderr and "The launcher killed this process" in done.stderr


@pytest.mark.parametrize("kinds", [{"all-reduce": 2}, {"ours": 1}, {"ours": 2, "all-reduce": 1}])
def test_a_step_that_is_not_wholly_fused_is_a_problem(kinds):
    found = {"xla": {"all-reduce": 2}, "fuse": kinds, "by hand": {"ours": 2}}
    (problem,) = rank.wrong_collectives(found, 2, ours=True)
    assert problem.startswith("'fuse' has")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--worlds=3"], "ranks is 3"),
        (["--worlds=1"], "pass 2 or more"),
        (["--steps=9", "--context=8"], "pass at most --context"),
        ([f"--nccl={__file__}"], "which is no libnccl.so.2"),
        (["--worlds=2"], "2 ranks must share a GPU"),
    ],
)
def test_bad_options_are_refused_before_any_rank_starts(options, message, capsys, monkeypatch):
    monkeypatch.setattr(launch, "find_gpus", lambda: (1, None))
    with pytest.raises(SystemExit):
        command.main(options)
    assert message in capsys.readouterr().err
