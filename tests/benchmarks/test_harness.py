"""`python -m benchmarks`, on a catalogue with made-up times."""

import pytest

from benchmarks import __main__ as command
from benchmarks import catalogue
from benchmarks.harness import manual
from benchmarks.harness.options import Options
from jax_custom_ar._measure.results import Report
from jax_custom_ar._measure.timing import Case
from tests import launch

MADE_UP = "tests.scenarios.catalogue"


@pytest.fixture
def run(tmp_path, capsys):
    def run(line, catalogue=MADE_UP):
        status = command.main([*line.split(), f"--into={tmp_path}"], catalogue)
        return status, *capsys.readouterr()

    return run


def timed(path):
    return [(result.rows, result.contender) for result in Report.load(path).results]


def test_a_goal_is_run_shown_and_written_into_the_manual(run, tmp_path, monkeypatch):
    page = tmp_path / "page.md"
    page.write_text("Before.\n<!-- results: steady -->\nStale.\n<!-- end -->\nAfter.\n")
    (tmp_path / "stored").mkdir()
    monkeypatch.setattr(command, "PAGES", [page])
    monkeypatch.setattr(command, "STORED", tmp_path / "stored")

    status, out, err = run("7 --manual --plot")
    assert status == 0
    assert "[2/2" in err
    assert "rival: fast" in out and "rival: slow" not in out
    assert "MISSED: ours over rival is 0.500, at worst 1.000 (mean 0.6, worst 0.9)" in out
    assert (tmp_path / "steady.png").stat().st_size
    text = page.read_text()
    assert "| ours | 1 | 1 to 4 | 0.50 | 1.00±0.00 |" in text
    assert text.startswith("Before.") and text.endswith("After.\n") and "Stale" not in text
    assert run("--show")[1] == out

    kept = (tmp_path / "stored" / "steady.json").read_text()
    Report(Report.load(tmp_path / "steady.json").machine, [], []).save(tmp_path / "steady.json")
    assert "steady is not kept" in run("steady --show --manual")[2]
    assert (tmp_path / "stored" / "steady.json").read_text() == kept


def test_each_fault_is_named_and_the_rest_is_timed(run, tmp_path):
    status, out, _ = run("faulty --rounds 1")
    assert status == 1
    wanted = [(1, "rival"), (2, "rival"), (2, "ours"), (4, "rival"), (4, "ours")]
    assert timed(tmp_path / "faulty.json") == wanted
    for words in (
        "wrong on work bfloat16[1, 8] W=1: WrongResult: its result is off by 1",
        "lone on work bfloat16[1, 8] W=1: WrongResult: there is no result of wrong",
        "crashes on work bfloat16[2, 8] W=1: its process ended with status 3\nits last words",
        "every contender on work bfloat16[3, 8] W=1: ZeroDivisionError",
        "ours on work bfloat16[4, 8] W=1: it took 0.50±0.00 of rival",
    ):
        assert f"FAILED {words}" in out


def test_a_contender_that_hangs_is_left_out(run, tmp_path):
    status, out, _ = run("hanging --patience 12")
    assert status == 1
    assert "FAILED hangs on work bfloat16[1, 8] W=1: nothing ended for 12 s" in out
    assert timed(tmp_path / "hanging.json") == [(1, "ours")]


@pytest.mark.parametrize(
    ("line", "gpus", "message"),
    [
        ("nothing", 0, "no benchmark has the name or the goal nothing"),
        ("decode --worlds 1", 0, "pass 2 or more"),
        ("decode", 1, "2 ranks must share a GPU"),
        (f"decode --nccl {__file__}", 0, "which is no libnccl.so.2"),
        ("decode --patterns other", 0, "none of the patterns of decode"),
        ("one_shot", 0, "one_shot cannot run: its C++ driver needs a GPU"),
        ("link", 0, "needs a GPU, or --emulated"),
        ("link --rows 9", 1, "rows that they can share"),
        ("link --link 2 0", 1, "pass a latency"),
        ("norm --manual --tiny", 0, "leave out --tiny"),
        ("norm --show", 0, "norm.json: it cannot be read"),
    ],
    ids=lambda value: str(value).partition("/")[0],
)
def test_bad_input_is_refused_before_any_rank_starts(run, monkeypatch, line, gpus, message):
    monkeypatch.setattr(launch, "find_gpus", lambda: (gpus, None))
    monkeypatch.setattr(launch, "launch", None)
    status, _, err = run(line, "benchmarks.catalogue")
    assert status == 2
    assert message in err


def test_sizes_that_are_given_replace_the_declared_ones():
    declared = [Case("a", 1, 1, 8), Case("a", 2, 1, 8), Case("a", 4, 2, 8), Case("b", 2, 1, 8)]
    chosen = Options(patterns=["a"], worlds=[8], rows=[3]).cases(declared)
    assert chosen == [Case("a", 1, 3, 8), Case("a", 8, 3, 8)]


@pytest.mark.parametrize("page", command.PAGES, ids=lambda page: page.name)
def test_the_manual_shows_the_stored_results(page):
    assert page.read_text() == manual.rewritten(page, catalogue.BENCHMARKS, command.STORED)


def test_every_stored_result_is_in_the_manual():
    shown = {name for page in command.PAGES for name in manual.named_in(page)}
    assert shown and shown == {path.stem for path in command.STORED.glob("*.json")}
