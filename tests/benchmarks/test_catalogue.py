"""The real benchmarks, at small sizes and with the emulated kernels."""

import types

import pytest

from benchmarks import __main__ as command
from benchmarks import kernels, steps
from benchmarks.harness.options import Options
from jax_custom_ar._measure.results import Report
from jax_custom_ar._measure.timing import Case
from jax_custom_ar._measure.workloads import WrongResult
from tests import emulator

PARALLEL = "training, sequence parallel"


@pytest.mark.parametrize(
    ("names", "patterns"),
    [
        (
            ["decode", "short_steps", "short"],
            ["decode", "prefill", PARALLEL, "rms_norm_all_gather"],
        ),
        (["xla_kernels"], ["norm"]),
        (["norm", "backward", "host", "row_programs"], ["backward", "norm", "dropout"]),
        (["link", "decode_layer", "long_layer"], ["sum", "decode layer", "training"]),
    ],
    ids=["processes", "devices", "vmap", "mirrored"],
)
def test_every_contender_passes_its_check(names, patterns, tmp_path, capsys):
    emulator.build()
    words = ["--tiny", "--emulated", "--rounds=1", f"--into={tmp_path}", "--patterns", *patterns]
    command.main([*names, *words])
    for name in names:
        found = Report.load(tmp_path / f"{name}.json")
        # On a CPU a time is noise, and may be under the link's.
        assert not [failure for failure in found.failures if "it took" not in failure]
        assert {result.baseline for result in found.results} == {False, True}
        if name in ("decode", "short", "xla_kernels", "link", "decode_layer", "long_layer"):
            assert all(result.exchange for result in found.results if not result.baseline)


def test_the_projection_is_not_called_measured(tmp_path, capsys):
    assert command.main(["projection", "--rows=1", f"--into={tmp_path}"]) == 0
    assert "Projected and published, not measured" in capsys.readouterr().out
    us = {r.contender: r.us for r in Report.load(tmp_path / "projection.json").results}
    assert us["published, best library"] == pytest.approx(3.5, abs=0.05)
    assert us["published, NCCL"] == pytest.approx(16.0, abs=0.05)


@pytest.mark.parametrize("kinds", [["all-reduce"] * 2, ["ours"], ["ours", "ours", "all-reduce"]])
def test_a_step_that_is_not_wholly_fused_is_not_timed(kinds, monkeypatch):
    found = [types.SimpleNamespace(kind=kind) for kind in kinds]
    monkeypatch.setattr(steps._compiled, "collectives", lambda text: found)
    with pytest.raises(WrongResult, match="should be 2 of ours"):
        steps.require_fused(2, "")


@pytest.mark.parametrize(("name", "wanted"), [("one_shot", [0, 3, 5]), ("one_shot_pdl", [1, 4])])
def test_a_drivers_contenders_meet_their_like(name, wanted):
    kinds = ["ours", "ours PDL", "swept", "trtllm", "trtllm PDL", "mnnvl"]
    same = {"strategy": "one_shot", "setting": "1x256", "blocks": "8"}
    listed = [same | {"library": kind.split()[0], "pdl": kind.partition(" ")[2]} for kind in kinds]
    driver = types.SimpleNamespace(enter=lambda *request: listed, sample=lambda index: index)
    site = types.SimpleNamespace(driver=driver, options=Options())
    found = kernels.BENCHMARKS[name].contenders(Case("norm", 2, 1, 4096), site)
    assert [contender.sample()["device"] for contender in found.values()] == wanted
    assert [name.partition(":")[0] for name in found] == ["ours", *["FlashInfer"] * len(wanted[1:])]
