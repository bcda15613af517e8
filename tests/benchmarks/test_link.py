"""The simulated link gives a mirror's sums, and never early."""

import sys

import pytest

from benchmarks.link import headers
from jax_custom_ar._base import _native, _nvrtc
from jax_custom_ar._rules._preview import Card, kernel_sources
from tests import launch
from tests.support import routes, sample
from tests.support.cases import Case

LINK = headers.Link(2, 350)


@pytest.mark.needs(kernels=routes.KERNELS, ranks="vmap", world=1)
@pytest.mark.parametrize(("check", "ranks_"), [("sums", 4), ("pace", 2)])
@pytest.mark.parametrize("two_shot", ["two_shot", "pipelined"])
def test_one_rank_meets_its_mirror_images(way, check, ranks_, two_shot):
    command = [sys.executable, "-m", "tests.scenarios.mirrored", way.kernels, check, str(ranks_)]
    (done,) = launch.launch([*command, two_shot], timeout=300)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    "case",
    [
        Case("one_shot", 8, shape=(1, 8192)),
        Case("two_shot", 8, shape=(256, 8192)),
        Case("two_shot", 4, shape=(256, 8192), shard_residual=True),
        Case("pipelined", 8, shape=(4096, 8192)),
    ],
    ids=str,
)
def test_its_kernels_compile_for_hopper_without_spills(case):
    source = kernel_sources(sample.text_of(case), Card(90, 132))[0]
    patched = headers.with_link(_native.module.headers(), LINK)
    _, log = _nvrtc.kernel(source, patched, _nvrtc.options(90))
    assert f"columns = int({case.shape[1]})" in source
    assert not _nvrtc.spills(log), log


def test_a_header_that_has_changed_is_named():
    changed = {
        name: text.replace("peek", "look") for name, text in _native.module.headers().items()
    }
    with pytest.raises(RuntimeError, match=r"lamport\.cuh has changed"):
        headers.with_link(changed, LINK)
