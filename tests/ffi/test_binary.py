"""What the compiler made of the kernels, for every architecture in the built module."""

import collections
import importlib.util
import os
import re
import shutil
import struct
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

EXCHANGES = ("OneShot", "OneShotPull", "TwoShot", "SwitchTwoShot")
EXCHANGES += ("Fp8Wire", "Sharded", "ShardedFp8")
DTYPES = {"13__nv_bfloat16": "BF16", "6__half": "F16", "f": "F32"}
# Features and Rows in ffi/shared/.
SLIM, FULL = 0, 2**32 - 1
ONE_ROW, MANY_ROWS = 0, 1
HOPPER, BLACKWELL = 90, 100
# What users pay for each architecture. They download the module.
# Every GPU loads all of its machine code, which also stands for the time to build it.
MODULE_BYTES_FIXED, MODULE_BYTES_EACH = 1_700_000, 1_850_000
CODE_BYTES = 10_400_000
SYMBOL = re.compile(
    rf"(fused|backward|leaves)_kernelINS_\d+(\w+?)ENS_6ConfigI({'|'.join(DTYPES)})"
    r"Li(\d+)ELj(\d+)ELNS_4RowsE(\d)ELi(\d+)E"
)


class Kernel(NamedTuple):
    exchange: str
    dtype: str = "BF16"
    vectors: int = 2
    features: int = FULL
    rows: int = MANY_ROWS
    world: int = 0
    kind: str = "fused"

    @classmethod
    def of(cls, symbol):
        if "add_totals_kernel" in symbol:
            return cls("Local", kind="totals")
        if "sharded_norm_kernel" in symbol:
            return cls("Squares", kind="sharded_norm")
        for kind in ("product", "start"):
            if f"{kind}_kernel" in symbol:
                return cls("None", kind=kind)
        found = SYMBOL.search(symbol)
        assert found, f"{symbol} is not one of our kernels"
        kind, exchange, dtype, *numbers = found.groups()
        return cls(exchange, DTYPES[dtype], *map(int, numbers), kind)


class Usage(NamedTuple):
    architecture: int
    symbol: str
    stack_bytes: int
    local_bytes: int


DECODE = Kernel("OneShot", vectors=1, features=SLIM, rows=ONE_ROW, world=8)
LINKED = (DECODE, *map(Kernel, EXCHANGES))
SWITCH_SUMS = tuple(Kernel("SwitchTwoShot", dtype) for dtype in DTYPES.values())
DISASSEMBLED = {Kernel("Local"), *LINKED, *SWITCH_SUMS}


def each(kernels):
    return pytest.mark.parametrize("kernel", kernels, ids=lambda k: "-".join(map(str, k)))


def functions(dump, heading):
    """The architecture, symbol and text of each function in cuobjdump's output."""
    for section in re.split(r"^arch = sm_", dump, flags=re.MULTILINE)[1:]:
        _, *pieces = re.split(heading, section)
        for symbol, text in zip(pieces[::2], pieces[1::2], strict=True):
            yield int(re.match(r"\d+", section)[0]), symbol, text


@pytest.fixture(scope="module")
def module():
    found = importlib.util.find_spec("jax_custom_ar._ffi")
    if found is None:
        pytest.skip("the CUDA module is not built")
    return Path(found.origin)


@pytest.fixture(scope="module")
def cuobjdump(module):
    wheels = importlib.util.find_spec("nvidia")
    folders = [Path(f, "cu13", "bin") for f in wheels.submodule_search_locations] if wheels else []
    path = os.pathsep.join([*map(str, folders), os.environ.get("PATH", os.defpath)])
    for tool in ("cuobjdump", "nvdisasm"):
        if not shutil.which(tool, path=path):
            pytest.skip(f"{tool} is missing; install nvidia-cuda-{tool}")

    def run(*options, folder=None, file=module):
        command = ["cuobjdump", *options, file]
        environment = os.environ | {"PATH": path}
        done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=folder)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture(scope="module")
def usages(cuobjdump):
    found = [
        Usage(
            architecture, symbol, *map(int, re.search(r"STACK:(\d+).*LOCAL:(\d+)", text).groups())
        )
        for architecture, symbol, text in functions(cuobjdump("-res-usage"), r"Function (\w+):")
    ]
    assert found, "cuobjdump lists no kernel"
    return found


@pytest.fixture(scope="module")
def cubins(cuobjdump, tmp_path_factory):
    """The architecture and path of each source file's machine code."""
    folder = tmp_path_factory.mktemp("cubins")
    cuobjdump("-xelf", "all", folder=folder)
    return [(int(re.search(r"sm_(\d+)", path.name)[1]), path) for path in folder.glob("*.cubin")]


@pytest.fixture(scope="module")
def opcodes(cuobjdump, usages):
    """`opcodes(kernel)` counts the kernel's instructions by opcode, for each architecture."""
    symbols = sorted({u.symbol for u in usages if Kernel.of(u.symbol) in DISASSEMBLED})
    dump = cuobjdump("-sass", "-fun", ",".join(symbols))
    counts = collections.defaultdict(dict)
    for architecture, symbol, text in functions(dump, r"Function : (\w+)"):
        found = re.findall(r"/\*[0-9a-f]{4,}\*/ +(?:@\S+ +)?([A-Z][\w.]*)", text)
        counts[Kernel.of(symbol)][architecture] = collections.Counter(found)

    def of(kernel):
        assert counts[kernel].keys() == {u.architecture for u in usages}, f"{kernel} is missing"
        return counts[kernel].items()

    return of


def count(counts, pattern):
    return sum(n for opcode, n in counts.items() if re.fullmatch(pattern, opcode))


def test_no_kernel_spills_or_has_a_stack_frame(usages):
    offenders = [
        f"sm_{u.architecture} {Kernel.of(u.symbol)}: {u.stack_bytes + u.local_bytes} bytes"
        for u in usages
        if u.stack_bytes or u.local_bytes
    ]
    assert not offenders, "\n".join(["these kernels use local memory:", *offenders])


def test_copies_into_shared_memory_read_only_registers_that_are_set(cuobjdump, cubins, usages):
    """`for_copies` in ffi/device/ptx.cuh says what ptxas otherwise does."""
    products = [(sm, path) for sm, path in cubins if b"product_kernel" in path.read_bytes()]
    assert {sm for sm, _ in products} == {usage.architecture for usage in usages}
    for architecture, path in products:
        copies = re.findall(r"LDGSTS\S* (.*?);", cuobjdump("-sass", file=path))
        unset = [copy for copy in copies if re.search(r"desc\[UR\d*[13579]\]", copy)]
        assert copies and not unset, architecture


def test_every_architecture_has_the_same_kernels(usages):
    kernels = collections.defaultdict(list)
    for usage in usages:
        kernels[usage.architecture].append(usage.symbol)
    assert len({frozenset(symbols) for symbols in kernels.values()}) == 1


def test_the_module_is_within_its_budget(module, cuobjdump, usages):
    # The PTX stands for every architecture that has no code of its own.
    architectures = len({usage.architecture for usage in usages}) + (".ptx" in cuobjdump("-lptx"))
    assert module.stat().st_size <= MODULE_BYTES_FIXED + architectures * MODULE_BYTES_EACH


def executable_bytes(elf):
    """The size of a 64-bit ELF file's sections of machine code."""
    start, stride, sections = struct.unpack_from("<40xQ10xHH", elf)
    headers = (struct.unpack_from("<8xQ16xQ", elf, start + i * stride) for i in range(sections))
    executable = 4
    return sum(size for flags, size in headers if flags & executable)


def test_each_architectures_machine_code_is_within_its_budget(cubins, usages):
    sizes = collections.Counter()
    for architecture, path in cubins:
        sizes[architecture] += executable_bytes(path.read_bytes())
    assert sizes.keys() == {usage.architecture for usage in usages}
    for architecture, size in sizes.items():
        assert 0 < size <= CODE_BYTES, f"sm_{architecture}"


@each([Kernel("Local"), *LINKED])
def test_arrays_move_in_16_byte_words(opcodes, kernel):
    for architecture, counts in opcodes(kernel):
        # Each word has x, the residual and the weight to load, and the residual and norm to store.
        # EF, EL and EN are cache hints.
        assert count(counts, r"LDG\.E(\.E[FLN])?\.128") >= 3 * kernel.vectors, architecture
        assert count(counts, r"STG\.E(\.E[FLN])?\.128") >= 2 * kernel.vectors, architecture


@each(LINKED)
def test_peers_exchange_16_byte_words(opcodes, kernel):
    for architecture, counts in opcodes(kernel):
        assert counts["LDG.E.128.STRONG.SYS"] and counts["STG.E.128.STRONG.SYS"], architecture
        # Headers, flags and failures are 8 bytes, and nothing is narrower.
        assert not count(counts, r"(LDG|STG)\.E(\.[US](8|16))?\.STRONG\.SYS"), architecture


@each(SWITCH_SUMS)
def test_the_switch_sums_16_bytes_in_float32_from_hopper_on(opcodes, kernel):
    """A multicast store cannot be checked here: it assembles to an ordinary store's opcode."""
    # Hopper and Blackwell spell float32 accumulation of 16-bit values differently.
    form = r"ADD\.F32x4" if kernel.dtype == "F32" else rf"(F32|HP)ADD\.{kernel.dtype}x8"
    for architecture, counts in opcodes(kernel):
        sums = count(counts, rf"LDGMC\.E\.{form}\.RN\.STRONG\.SYS")
        assert sums == count(counts, r"LDGMC.*"), architecture
        assert bool(sums) == (architecture >= HOPPER), architecture
        assert not sums or counts["MEMBAR.SC.SYS"], f"sm_{architecture} lacks fence.proxy.alias"


def test_decode_kernels_prefetch_on_hopper_alone(opcodes):
    for architecture, counts in opcodes(DECODE):
        assert count(counts, r"UBLKPF\.L2") == (architecture == HOPPER), architecture


def test_fp4_is_converted_by_the_hardware_from_blackwell_on(opcodes):
    for kernel in (Kernel("Local"), *map(Kernel, EXCHANGES)):
        for architecture, counts in opcodes(kernel):
            conversions = count(counts, r"F2FP\.SATFINITE\.E2M1\.F32.*")
            assert bool(conversions) == (architecture >= BLACKWELL), (architecture, kernel)
