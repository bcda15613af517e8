"""The host reads a stored program's text, and refuses a damaged one."""

import random
import re

import pytest

from jax_custom_ar._base import _native
from jax_custom_ar._call import _row_program

pytestmark = pytest.mark.needs(kernels=("emulated", "cuda"), ranks="vmap", world=1)

BF16, F32 = 0, 2
GOOD = (
    "1;sum bfloat16;input bfloat16 1;mul bfloat16 0 1;reduce_max bfloat16 2 0;result bfloat16 3 0"
)
BUFFERS = [(BF16, 6 * 64), (BF16, 2 * 64), (BF16, 6)]


def source(text=GOOD, buffers=BUFFERS, **changes):
    attributes = {"version": 3, "elements": 6 * 64, "columns": 64, "repeats": "3"}
    attributes |= {"operands": "x in0", "results": "out0", "row_program": text} | changes
    (found,) = _native.module.sources_of(attributes, buffers, 2, 90, 132, 0)
    return found


def test_the_source_has_the_programs_operations():
    assert re.findall(r"op::(\w+)", source()) == ["reduce_max", "mul"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1;sum", "2;sum", "version is unknown; upgrade"),
        ("mul bfloat16", "system bfloat16", "instruction 2: its operation is unknown"),
        ("mul bfloat16", "mul double", "its type is unknown"),
        ("mul bfloat16", "mul float32", "types do not suit"),
        ("16 0 1", "16 0", "too many or too few"),
        ("16 0 1", "16 0 2", "no earlier instruction"),
        ("16 0 1", "16 0 -1", "where a number belongs"),
        ("16 0 1", "16 0 1)", "where a number belongs"),
        ("16 0 1", "16 0 4294967296", "where a number belongs"),
        ("input bfloat16 1", "sum bfloat16", "the sum comes first"),
        ("input bfloat16 1", "input bfloat16 2", "has columns or has none"),
        ("16 2 0", "16 2 3", "power of two"),
        ("16 2 0", "16 2 128", "divides the row"),
        ("16 3 0", "16 2 0", "a result has an element for each row"),
        ("result", "gathered", "go with an all-gather"),
        ("result", "total", "a total has a float32 for each column"),
        ("result bfloat16 3 0", "convert float32 2;total float32 4 1", "totals need scratch"),
        ("result bfloat16 3 0", "convert float32 2" + ";total float32 4 1" * 3, "too many totals"),
        (";result bfloat16 3 0", "", "no result"),
        (
            ";result",
            ";neg bfloat16 3" * _row_program.MAX_INSTRUCTIONS + ";result",
            "too many instr",
        ),
        (";result", " " * 20000 + ";result", "too long"),
    ],
    ids=lambda text: text[:20],
)
def test_a_damaged_program_is_refused(old, new, message):
    assert GOOD.count(old) == 1
    with pytest.raises(ValueError, match=message):
        source(GOOD.replace(old, new))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"repeats": "0"}, "positive number for each input"),
        ({"repeats": "3 3"}, "positive number for each input"),
        ({"repeats": "2"}, "must divide the call's"),
        ({"results": "norm"}, "the result norm is unknown"),
        ({"eps": 1.0}, "eps"),
        ({"columns": 0}, "needs columns"),
        ({"buffers": [BUFFERS[0], (BF16, 100), BUFFERS[2]]}, "in0 has 100 elements"),
        ({"buffers": [*BUFFERS[:2], (BF16, 5)]}, "out0 has 5 elements"),
        ({"buffers": [*BUFFERS[:2], (F32, 6)]}, "out0 has the wrong dtype"),
        ({"buffers": [(F32, 6 * 64), *BUFFERS[1:]]}, "dtype of the program's sum"),
    ],
)
def test_a_program_that_does_not_suit_its_call_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        source(**changes)


def test_no_stored_text_reaches_the_source():
    rng, known, accepted = random.Random(0), set(re.findall(r"[A-Za-z_]+", source())), 0
    for _ in range(3000):
        at = rng.randrange(len(GOOD))
        text = (
            GOOD[:at]
            + rng.choice(["", "zq", '"', "\n#", "\0", " ", "0", "2", ";"])
            + GOOD[at + rng.randrange(2) :]
        )
        try:
            found = source(text)
        except ValueError:
            continue
        accepted += 1
        assert set(re.findall(r"[A-Za-z_]+", found)) <= known | {"spread"}, text
    assert 0 < accepted < 1000
