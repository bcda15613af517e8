"""The launcher that starts the tests' ranks."""

import contextlib
import sys

from tests import launch


def test_processes_under_mps_get_every_xla_flag(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_dump_to=somewhere")
    monkeypatch.setattr(launch, "private_mps", lambda: contextlib.nullcontext({}))
    show = [sys.executable, "-c", "import os; print(os.environ['XLA_FLAGS'])"]
    expected = {
        "--xla_dump_to=somewhere",
        "--xla_gpu_shard_autotuning=false",
        "--xla_gpu_enable_pdl=false",
    }
    results = launch.launch(show, processes=2, mps=True)
    assert [set(result.stdout.split()) for result in results] == [expected] * 2
