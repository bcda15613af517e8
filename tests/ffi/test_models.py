"""Exhaustive spin searches of the exchange protocol. See docs/internals/protocol.md."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

MODELS = Path(__file__).parents[1] / "models"

pytestmark = [
    pytest.mark.skipif(not shutil.which("spin"), reason="the model checker spin is not installed"),
    # spin preprocesses with gcc, whichever compiler builds the verifier.
    pytest.mark.skipif(not shutil.which("gcc"), reason="spin needs the C compiler gcc"),
]


def run(directory, *command):
    done = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def search(directory, options, *, optimise, deadlocks=True, model="all_reduce.pml"):
    """Returns the verifier's report, for options such as "W=3 ROWS=4" from options.pml."""
    shutil.copytree(MODELS, directory, dirs_exist_ok=True)
    defines = [f"-D{option}" for option in options.split()]
    complaints = run(directory, "spin", *defines, "-a", model)
    assert not complaints
    flags = ["-DSAFETY", "-DNOREDUCE", "-DNOFAIR", "-DMEMLIM=2048", "-Og" if optimise else "-O0"]
    run(directory, "gcc", "-w", *flags, "-o", "pan", "pan.c")
    return run(directory, "./pan", "-n", "-w22", "-m100000", *([] if deadlocks else ["-E"]))


@pytest.mark.parametrize(
    "options",
    [
        "W=2 BLOCKS=2 ROWS=3 LAG=1",
        "W=2 BLOCKS=1 ROWS=4 LAG=2",
        "W=3 BLOCKS=1 ROWS=4 LAG=1",
        "W=3 BLOCKS=1 ROWS=2 LAG=0",
        "W=3 BLOCKS=2 EXCHANGES=ONE_SHOT+ONE_SHOT_PULL+TWO_SHOT",
        "W=4 ISLANDS=2 ROWS=3 EXCHANGES=ONE_SHOT+FP8_WIRE",
        "W=2 BLOCKS=2 ROWS=4 EXCHANGES=ONE_SHOT+SHARDED+SCATTER+GATHER",
        "W=3 BLOCKS=1 EXCHANGES=TWO_SHOT+SCATTER+GATHER",
        "W=2 FAULTS=1 CALLS=3 BLOCKS=2 EXCHANGES=SCATTER+GATHER",
        "W=2 FAULTS=1 CALLS=3",
        "W=2 FAULTS=2 CALLS=3 EXCHANGES=ONE_SHOT+ONE_SHOT_PULL+TWO_SHOT",
        "W=2 FAULTS=1 CALLS=3 BLOCKS=2 EXCHANGES=ONE_SHOT_PULL+TWO_SHOT",
        "W=3 FAULTS=1 CALLS=3 ROWS=1 EXCHANGES=ONE_SHOT_PULL+TWO_SHOT",
        "W=3 FAULTS=1 CALLS=3 ROWS=1 EXCHANGES=ONE_SHOT",
    ],
)
def test_protocol_is_safe(tmp_path, options):
    assert_safe(search(tmp_path, options, optimise=True))


def test_starts_and_finishes_are_safe_in_any_order(tmp_path):
    assert_safe(search(tmp_path, "W=2 STEPS=4", optimise=True, model="side_stream.pml"))


@pytest.mark.parametrize(
    "options", ["W=2 CALLS=3", "W=2 STEP=2 AHEAD=3 ROWS=14", "W=2 FAULTS=1", "W=3 CALLS=1 ROWS=6"]
)
def test_the_pipeline_is_safe(tmp_path, options):
    assert_safe(search(tmp_path, options, optimise=True, model="pipeline.pml"))


def assert_safe(report):
    assert "errors: 0" in report, report
    # A search that runs out of depth or memory also reports no errors.
    assert "Full statespace search" in report, report
    assert not re.search("not completed|too small|MEMLIM|out of memory", report), report
    assert re.search(r"assertion violations\s+\+", report), report
    assert re.search(r"invalid end states\s+\+", report), report


DEADLOCK = "0"  # no assertions, which leaves spin's own check
# The mask tells our assertions from spin's own, such as an index out of range.
VIOLATION = r"assertion violated \( !\(\((\d+)&\1\)"


@pytest.mark.parametrize(
    ("bug", "exchanges", "broken", "options"),
    [
        ("ONE_LAMPORT_BUFFER", "ONE_SHOT", "NO_OVERWRITE", ""),
        ("ONE_LAMPORT_BUFFER", "MULTICAST_ONE_SHOT", "NO_OVERWRITE", ""),
        ("ONE_LAMPORT_BUFFER", "TWO_SHOT", "NO_OVERWRITE", ""),
        ("ONE_LAMPORT_BUFFER", "SHARDED", "NO_OVERWRITE", ""),
        ("ONE_LAMPORT_BUFFER", "FP8_WIRE", "NO_OVERWRITE", "W=4 ISLANDS=2"),
        ("ONE_LAMPORT_BUFFER", "MULTICAST_TWO_SHOT+ONE_SHOT", "NO_OVERWRITE", ""),
        ("ONE_LAMPORT_BUFFER", "SCATTER+GATHER", "NO_OVERWRITE", ""),
        ("UNEVEN_SHARES", "SCATTER", "INVARIANT", ""),
        ("ONE_STAGING_BUFFER", "ONE_SHOT_PULL", "RIGHT_OUTPUT", ""),
        ("ONE_STAGING_BUFFER", "ONE_SHOT_PULL+MULTICAST_TWO_SHOT", "NO_OVERWRITE", ""),
        ("ONE_HEADER_BUFFER", "ONE_SHOT", DEADLOCK, ""),
        ("CLEAR_BEFORE_READING", "ONE_SHOT", DEADLOCK, ""),
        ("CLEAR_BEFORE_READING", "TWO_SHOT", DEADLOCK, ""),
        ("CLEAR_BEFORE_READING", "MULTICAST_TWO_SHOT", DEADLOCK, ""),
        ("NEVER_CLEAR", "ONE_SHOT", "RIGHT_OUTPUT", ""),
        ("NEVER_CLEAR", "TWO_SHOT", "RIGHT_OUTPUT", ""),
        ("IGNORE_OWN_COPY", "MULTICAST_ONE_SHOT+TWO_SHOT", "RIGHT_OUTPUT", ""),
        ("IGNORE_OWN_COPY", "MULTICAST_SHARDED", "NO_OVERWRITE", ""),
        ("CHECK_HALF_A_WORD", "ONE_SHOT", "RIGHT_OUTPUT", ""),
        ("CHECK_HALF_A_WORD", "TWO_SHOT", "RIGHT_OUTPUT", ""),
        ("CHECK_HALF_A_WORD", "SHARDED_FP8", "RIGHT_OUTPUT", ""),
        ("NO_HEADERS", "ONE_SHOT", "RIGHT_OUTPUT", "FAULTS=1"),
        ("NO_HEADERS", "ONE_SHOT_PULL", "RIGHT_OUTPUT", "FAULTS=1"),
        ("NO_HEADERS", "TWO_SHOT", "RIGHT_OUTPUT", "FAULTS=1"),
        ("NO_HEADERS", "ONE_SHOT+TWO_SHOT", "INVARIANT", "FAULTS=1 W=3 BLOCKS=2 CALLS=1"),
        ("OLD_HEADER_DIFFERS", "ONE_SHOT", "NO_FALSE_ALARM", ""),
        ("FLAG_BEFORE_DATA", "ONE_SHOT_PULL", "RIGHT_OUTPUT", ""),
        ("FLAG_BEFORE_DATA", "MULTICAST_TWO_SHOT", "RIGHT_OUTPUT", ""),
        ("FLAG_MUST_EQUAL", "ONE_SHOT_PULL", DEADLOCK, ""),
        ("SEND_AFTER_FAILURE", "ONE_SHOT", "RIGHT_OUTPUT", "FAULTS=1"),
        ("SEND_AFTER_FAILURE", "ONE_SHOT_PULL", "RIGHT_OUTPUT", "FAULTS=1"),
        ("SEND_AFTER_FAILURE", "TWO_SHOT", "RIGHT_OUTPUT", "FAULTS=1"),
        ("PEERS_NOT_TOLD", "TWO_SHOT", DEADLOCK, "FAULTS=1"),
        ("FORGET_OWN_FAILURE", "ONE_SHOT", "FAILURE_STICKS", "FAULTS=1"),
    ],
)
def test_broken_protocol_is_caught(tmp_path, bug, exchanges, broken, options):
    """Only the property named `broken` is checked, so no other can stand in for it."""
    options = f"BUG={bug} EXCHANGES={exchanges} CHECKS={broken} {options}"
    # With two ranks the search is over sooner than the compiler would be.
    report = search(tmp_path, options, optimise="W=3" in options, deadlocks=broken == DEADLOCK)
    finding = "invalid end state" if broken == DEADLOCK else VIOLATION
    assert re.search(f"pan:1: {finding}", report), report


@pytest.mark.parametrize(
    ("bug", "broken"),
    [
        ("ONE_CHANNEL", "NO_OVERWRITE"),
        ("NO_WAIT", "RIGHT_OUTPUT"),
        ("TRUST_ANY_FINISH", "RIGHT_OUTPUT"),
        ("SIDE_FILLS_GPU", DEADLOCK),
    ],
)
def test_broken_starts_and_finishes_are_caught(tmp_path, bug, broken):
    how = {"optimise": False, "deadlocks": broken == DEADLOCK, "model": "side_stream.pml"}
    report = search(tmp_path, f"BUG={bug} CHECKS={broken} STEPS=3", **how)
    finding = "invalid end state" if broken == DEADLOCK else VIOLATION
    assert re.search(f"pan:1: {finding}", report), report


@pytest.mark.parametrize(
    ("bug", "broken"),
    [
        ("SHORT_LAG", "RIGHT_OUTPUT"),
        ("SHORT_RING", "RIGHT_OUTPUT"),
        ("NO_HEADERS", "RIGHT_OUTPUT"),
        ("NO_RELEASE", "RIGHT_OUTPUT"),
        ("SIGNAL_AFTER_FAILURE FAULTS=1", "RIGHT_OUTPUT"),
        ("FLAG_MUST_EQUAL", DEADLOCK),
        ("NO_LAST_SIGNAL", DEADLOCK),
    ],
)
def test_a_broken_pipeline_is_caught(tmp_path, bug, broken):
    how = {"optimise": False, "deadlocks": broken == DEADLOCK, "model": "pipeline.pml"}
    report = search(tmp_path, f"BUG={bug} CHECKS={broken}", **how)
    finding = "invalid end state" if broken == DEADLOCK else VIOLATION
    assert re.search(f"pan:1: {finding}", report), report
