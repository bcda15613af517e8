"""The GPU's protocol and quantiser code on the host. See docs/internals/protocol.md."""

import ctypes
import os
import re
import shutil
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from tests import emulator
from tests.support import oracle
from tests.support.oracle import BF16, E2M1, E4M3, E8M0, F16, F32, f32

BUILD = emulator.BUILD.with_name(f"host-{sys.implementation.cache_tag}")
COMPILER = os.environ.get("CXX", "c++")
RACE = "ThreadSanitizer: data race"
BLOCKS = {"FP8": 8, "DynamicFP8": 16, "MXFP8": 32, "NVFP4": 16}

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the CUDA headers are for Linux only"),
    pytest.mark.skipif(not shutil.which(COMPILER), reason="there is no C++ compiler"),
]


def run(*command, **options):
    return subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


@pytest.fixture(scope="module")
def stress(tmp_path_factory):
    probe = tmp_path_factory.mktemp("tsan") / "probe"
    built = run(COMPILER, "-fsanitize=thread", "-xc++", "-", "-o", probe, input="int main() {}")
    if built.returncode:
        pytest.skip(f"{COMPILER} has no ThreadSanitizer: {built.stdout}")
    # Older sanitizers crash, some of the time, under the address randomisation of newer kernels.
    fixed = ["setarch", os.uname().machine, "-R"]
    prefix = fixed if shutil.which("setarch") and not run(*fixed, "true").returncode else []
    if (started := run(*prefix, probe)).returncode:
        pytest.skip(f"ThreadSanitizer cannot start here: {started.stdout}")
    emulator.build("stress", BUILD)
    environment = os.environ | {"TSAN_OPTIONS": "halt_on_error=1"}
    program = BUILD / "host" / "stress"
    kernels = tmp_path_factory.mktemp("kernels")
    return lambda *arguments: run(*prefix, program, kernels, *map(str, arguments), env=environment)


@pytest.mark.parametrize(("world", "rounds"), [(2, 5), (3, 2), (4, 2)])
def test_random_calls_have_no_race_and_no_wrong_result(stress, world, rounds):
    seed = world
    done = stress(world, seed, rounds)
    assert done.returncode == 0, done.stdout
    counts = {name: int(count) for name, count in re.findall(r"(\w+)=(\d+)", done.stdout)}
    assert counts["kernels"] > counts["calls"], "no message went in pieces"
    assert counts["partial_words"] > 0, "no poll met a torn word"


@pytest.mark.parametrize(
    ("bug", "complaint"),
    [
        ("flag_without_release", RACE),
        ("flag_without_acquire", RACE),
        ("one_staging_buffer", RACE),
        ("no_headers", RACE),
        ("poll_one_part", "wrong result"),
    ],
)
def test_a_broken_protocol_is_caught(stress, bug, complaint):
    done = stress(2, 2, 5 if complaint == RACE else 1, bug)
    assert done.returncode != 0
    assert complaint in done.stdout


@pytest.fixture(scope="module")
def quantise():
    """`quantise(kind, blocks, scale)` gives the codes, and a column of the blocks' scales."""
    functions = {}
    for dtype, name in ((BF16, "quantisersBfloat16"), (F16, "quantisersFloat16")):
        emulator.build(name, BUILD)
        functions[np.dtype(dtype)] = ctypes.CDLL(str(BUILD / "host" / f"lib{name}.so")).quantise

    def call(kind, y, scale):
        y = np.ascontiguousarray(y)
        words, scales = np.empty((y.size // 8, 16), np.uint8), np.empty((len(y), 1), np.uint32)
        sizes = len(words), y.shape[1] // 8, ctypes.c_float(scale)
        functions[y.dtype](kind.encode(), y.ctypes, *sizes, words.ctypes, scales.ctypes)
        if kind == "NVFP4":
            codes = np.stack([words[:, :4] & 15, words[:, :4] >> 4], axis=-1).view(E2M1)
        else:
            codes = words[:, :8].view(E4M3)
        stored = {"MXFP8": E8M0, "NVFP4": E4M3}.get(kind)
        scales = scales.astype(np.uint8).view(stored) if stored else scales.view(F32)
        return codes.reshape(y.shape), scales

    return call


def recipe(kind, y, scale):
    """As in docs/reference/arithmetic.md, for blocks without NaN. Ties get no leeway."""
    y, gain = f32(y), f32(1) / f32(scale)
    if kind == "FP8":
        return oracle.encode(y * gain, E4M3), None
    amax = np.minimum(np.abs(y).max(axis=1, keepdims=True), np.finfo(F32).max)
    if kind == "NVFP4":
        scales = oracle.encode(gain * amax / f32(6), E4M3)
        return oracle.encode(np.where(f32(scales), y * (gain / f32(scales)), 0), E2M1), scales
    scales = amax / f32(448)
    if kind == "MXFP8":
        # Where float32 subnormals are kept, as here, one rounds up to the least normal number.
        powers = np.maximum(np.ceil(np.log2(oracle.f64(scales))), np.where(scales, -126, -127))
        scales = np.exp2(powers).astype(E8M0)
    return oracle.encode(np.where(f32(scales), y / f32(scales), 0), E4M3), scales


def check(quantise, kind, y, scale=1.0):
    codes, scales = quantise(kind, y, scale)
    with np.errstate(all="ignore"):
        nan = np.isnan(f32(y))
        clean = slice(None) if kind == "FP8" else ~nan.any(axis=1)
        want_codes, want_scales = recipe(kind, y[clean], scale)
        oracle.assert_equal("codes", codes[clean], want_codes)
        if kind != "FP8":
            oracle.assert_equal("scales", scales[clean], want_scales)
            assert np.isnan(f32(codes) * f32(scales))[nan].all(), "a NaN was lost"
    # These two patterns stand for an empty word when a sharded residual's results travel.
    if kind == "NVFP4":
        assert not (oracle.bits(codes).reshape(-1, 8) == 8).all(axis=1).any()
    if kind == "MXFP8":
        assert not (oracle.bits(scales) == 0xFE).any()


def every_value(dtype):
    return np.arange(1 << 16, dtype=np.uint16).view(dtype)


def given_scales(kind):
    return (1.0, 0.0123, 2.0**-20, 37.5) if kind in ("FP8", "NVFP4") else (1.0,)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("kind", ["DynamicFP8", "MXFP8", "NVFP4"])
def test_every_value_as_the_largest_of_its_block(quantise, kind, dtype):
    values, block = every_value(dtype), BLOCKS[kind]
    fractions = f32(np.random.default_rng(0).uniform(-1, 1, (len(values), block)))
    with np.errstate(invalid="ignore"):
        bounds = np.nan_to_num(f32(values), posinf=1, neginf=1)
    y = (bounds[:, None] * fractions).astype(dtype)
    rows = np.arange(len(y))
    y[rows, rows % block] = values
    for scale in given_scales(kind):
        check(quantise, kind, y, scale)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("kind", BLOCKS)
def test_every_value_as_an_element(quantise, kind, dtype):
    """One more value in each block sets its scale, unless an element is larger."""
    values, others = every_value(dtype), BLOCKS[kind] - 1
    with np.errstate(invalid="ignore"):
        nan = np.isnan(f32(values))
    # NaNs get blocks of their own, where they cannot hide a number.
    parts = [np.resize(v, (-(-len(v) // others), others)) for v in (values[~nan], values[nan])]
    elements = np.concatenate(parts)
    # 6 and 448 make a scale of one, under which many values are exact ties.
    for largest in (0, 1e-3, 1, 6, 448, 1000, ml_dtypes.finfo(dtype).max, np.inf):
        y = np.insert(elements, 0, largest, axis=1)
        for scale in given_scales(kind):
            check(quantise, kind, y, scale)
