"""What NVRTC makes of a broad sample of calls, for every supported architecture."""

import collections
import functools
import importlib.util
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from jax_custom_ar._base import _native, _nvrtc
from jax_custom_ar._rules._preview import Card, kernel_sources
from tests.support import sample
from tests.support.cases import DTYPES, EXCHANGES, Case

HOPPER, BLACKWELL = 90, 100
ARCHITECTURES = (80, 86, 89, 90, 100, 103, 110, 120)
# Each architecture takes its own share of the sample. KERNEL_SHARE=1 gives each all of it.
SHARE = int(os.environ.get("KERNEL_SHARE", 144))
MODULE_BYTES = 1_000_000

pytestmark = pytest.mark.skipif(_native.module is None, reason="the CUDA module is not built")
families = pytest.mark.parametrize("architecture", [80, 90, 100, 120])


def compiled(source, architecture):
    """Without the cache, which would have no log."""
    return _nvrtc.kernel(source, _native.module.headers(), _nvrtc.options(architecture))


@pytest.fixture(scope="module")
def disassemble(tmp_path_factory):
    wheels = importlib.util.find_spec("nvidia")
    folders = [Path(f, "cu13", "bin") for f in wheels.submodule_search_locations] if wheels else []
    path = os.pathsep.join([*map(str, folders), os.environ.get("PATH", os.defpath)])
    if not (program := shutil.which("nvdisasm", path=path)):
        pytest.skip("nvdisasm is missing; install nvidia-cuda-nvdisasm")
    file = tmp_path_factory.mktemp("cubins") / "kernel.cubin"

    @functools.cache
    def run(source, architecture):
        file.write_bytes(compiled(source, architecture)[0])
        return subprocess.run(
            [program, "-c", file], capture_output=True, text=True, check=True
        ).stdout

    return run


def counter(code):
    """`count(pattern)` says how many instructions have such an opcode."""
    found = collections.Counter(re.findall(r"/\*[0-9a-f]{4,}\*/ +(?:@\S+ +)?([A-Z][\w.]*)", code))
    return lambda pattern: sum(n for opcode, n in found.items() if re.fullmatch(pattern, opcode))


@pytest.fixture
def opcodes(disassemble, architecture):
    def of(via, **options):
        case = Case(via, 1 if via == "local" else 4, shape=(4, 4096), **options)
        source = kernel_sources(sample.text_of(case), Card(architecture, 132))[0]
        return counter(disassemble(source, architecture))

    return of


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_no_kernel_spills_or_draws_a_warning(architecture):
    sources = sample.sources(architecture)
    common = {*sample.plain_sources(architecture)} if architecture == HOPPER else set()
    own = {*sources[ARCHITECTURES.index(architecture) % SHARE :: SHARE], *common}
    assert len(own) > 500 // SHARE

    def complaint(source):
        log = compiled(source, architecture)[1]
        local_bytes = re.findall(r"(\d+) bytes (?:stack frame|spill stores)", log)
        assert local_bytes, log
        return f"{log}\n{source}" if "warning" in log or any(map(int, local_bytes)) else ""

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        assert not "\n".join(filter(None, pool.map(complaint, own)))


def test_a_local_kernel_that_spills_gets_more_registers():
    source = next(
        s for s in sample.plain_sources(HOPPER) if "Local" in s and "vectors = int(4)" in s
    )
    crowded = re.sub(r"resident = int\(\d+\)", "resident = int(2048)", source)
    assert _nvrtc.spills(_nvrtc.run(crowded, _native.module.headers(), _nvrtc.options(HOPPER))[1])
    assert not _nvrtc.spills(compiled(crowded, HOPPER)[1])


def test_the_sample_has_every_skeleton_and_every_exchange():
    included = {name for s in sample.sources(HOPPER) for name in re.findall(r'#include "(.*)"', s)}
    parts = {
        name for name in _native.module.headers() if re.match("device/(kernels|exchange)/", name)
    }
    helpers = ("hooks", "linked", "reduce_scatter", "fp8_scatter")
    assert parts - included == {f"device/exchange/{name}.cuh" for name in helpers}


def test_a_gpu_that_is_newer_than_the_compiler_gets_ptx():
    source = next(iter(sample.plain_sources(HOPPER)))
    assert re.search(rb"\.target sm_1\d\d\n", compiled(source, 990)[0])


def test_an_empty_log_leaves_pythons_own_bytes_alone():
    assert _nvrtc.run("", {}, ("--gpu-architecture=sm_90",))[1] == ""
    assert [bytes([byte])[0] for byte in range(256)] == [*range(256)] and b" "[0] == 32


def test_the_module_is_within_its_budget():
    assert Path(_native.module.__file__).stat().st_size <= MODULE_BYTES


@pytest.mark.parametrize("architecture", [HOPPER, BLACKWELL])
def test_copies_through_shared_memory_have_set_registers_and_whole_words(disassemble, architecture):
    """`for_copies` in ffi/device/ptx.cuh says what ptxas otherwise does."""
    sources = {s for s in sample.matmul_sources(architecture) if "kernels/matmul" in s}
    assert len(sources) > 5
    texts = map(sample.text_of, sample.pipelined_calls()[::4])
    pipelines = {s for text in texts for s in kernel_sources(text, Card(architecture, 132))}
    pipelines = {s for s in pipelines if "kernels/pipeline" in s}
    assert len(pipelines) > 3
    for source in pipelines:
        count = counter(disassemble(source, architecture))
        assert count(r"LDS\.128") >= count(r"DEPBAR\.LE") > 0, source
    for source in sources | pipelines:
        copies = re.findall(r"LDGSTS\S* (.*?);", disassemble(source, architecture))
        unset = [copy for copy in copies if re.search(r"desc\[UR\d*[13579]\]", copy)]
        assert copies and not unset, source


@families
@pytest.mark.parametrize("via", ["local", *EXCHANGES])
def test_arrays_and_messages_move_in_16_byte_words(opcodes, via):
    count = opcodes(via)
    # x, the residual and the weight, and then the residual and the norm. EF, EL and EN are hints.
    assert count(r"LDG\.E(\.E[FLN])?\.128") >= 3 and count(r"STG\.E(\.E[FLN])?\.128") >= 2
    if via != "local":
        assert count(r"LDG\.E\.128\.STRONG\.SYS") and count(r"STG\.E\.128\.STRONG\.SYS")
    # Headers, flags and failures are 8 bytes, and nothing is narrower.
    assert not count(r"(LDG|STG)\.E(\.[US](8|16))?\.STRONG\.SYS")


@families
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_switch_sums_16_bytes_in_float32_from_hopper_on(opcodes, architecture, dtype):
    """A multicast store cannot be checked here: it assembles to an ordinary store's opcode."""
    count = opcodes("multicast_two_shot", dtype=dtype)
    # Hopper and Blackwell spell float32 accumulation of 16-bit values differently.
    form = r"ADD\.F32x4" if dtype == "f32" else rf"(F32|HP)ADD\.{dtype.upper()}x8"
    sums = count(rf"LDGMC\.E\.{form}\.RN\.STRONG\.SYS")
    assert sums == count(r"LDGMC.*") and bool(sums) == (architecture >= HOPPER)
    assert not sums or count(r"MEMBAR\.SC\.SYS"), "fence.proxy.alias is missing"


@families
def test_a_named_weight_is_prefetched_on_hopper_alone(disassemble, architecture):
    attributes = {"version": 3, "elements": 4096, "columns": 4096, "results": "norm"}
    attributes["operands"], buffers = "x prefetch", [(0, 4096), (0, 1 << 22), (0, 4096)]
    (source,) = _native.module.sources_of(attributes, buffers, 2, architecture, 132, 0)
    assert counter(disassemble(source, architecture))(r"UBLKPF\.L2") == (architecture == HOPPER)


@families
@pytest.mark.parametrize("quant", ["nvfp4", "mxfp4"])
def test_fp4_is_converted_by_the_hardware_from_blackwell_on(opcodes, architecture, quant):
    count = opcodes("one_shot", quant=quant)
    assert bool(count(r"F2FP\.SATFINITE\.E2M1\.F32.*")) == (architecture >= BLACKWELL)
    # A thread's eight codes are four bytes.
    assert count(r"STG\.E(\.E[FLN])?") and not count(r"STG\.E(\.E[FLN])?\.64")
