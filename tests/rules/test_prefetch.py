"""A decode step's call that is told the next matmul's weight brings its start into the cache."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_custom_ar as car
from tests import emulator
from tests.support import routes
from tests.support.oracle import BF16, F32
from tests.support.ways import AXIS

ALONE = pytest.mark.needs(kernels=routes.KERNELS, ranks="vmap")
EMULATED = pytest.mark.needs(kernels="emulated", ranks="vmap")
H = 1024
MOST_BYTES, MOST_BLOCK_BYTES = 4 << 20, 256 << 10  # in ffi/host/launch.cc


def random(*shape, dtype=F32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def layer(x, w, **options):
    """The first matmul is too shallow to run inside the call."""
    first = jnp.ones((8, x.shape[-1]), x.dtype)
    return car.matmul_rms_norm(x[:, :8], first, then=w, residual=x, **options)[1]


def prefetched(compiled):
    """How many elements the weight has, in each call that prefetches."""
    found = []
    for line in compiled.as_text().splitlines():
        if '"jax_custom_ar"' in line and " prefetch" in line:
            roles = re.search(r' operands = "(.*?)"', line)[1].split()
            shapes = re.findall(r"\[([\d,]*)\]", line.partition("constraints=")[2])
            found.append(np.prod([*map(int, shapes[roles.index("prefetch")].split(","))]))
    return found


def compiled_both_ways(monkeypatch, jit, *arguments):
    """With the switch on, once that has given the same bits as with it off."""
    programs = []
    for setting in ("0", "1"):
        monkeypatch.setenv("JAX_CUSTOM_AR_PREFETCH", setting)
        jax.clear_caches()
        programs.append(jit().lower(*arguments).compile())
    off, on = (jax.tree.leaves(program(*arguments)) for program in programs)
    for without, with_it in zip(off, on, strict=True):
        for a, b in zip(without.addressable_shards, with_it.addressable_shards, strict=True):
            assert np.asarray(a.data).tobytes() == np.asarray(b.data).tobytes()
    assert prefetched(programs[0]) == []
    return programs[1]


def compiled(monkeypatch, fn, *arrays):
    return compiled_both_ways(monkeypatch, lambda: jax.jit(fn), *map(jnp.asarray, arrays))


@ALONE
@pytest.mark.sanitize
@pytest.mark.parametrize("rows", [1, 4, 64])
def test_a_norm_is_given_the_next_weight(monkeypatch, rows):
    program = compiled(monkeypatch, layer, random(rows, H), random(H, 384))
    assert prefetched(program) == [H * 384]


@ALONE
@pytest.mark.parametrize(("rows", "columns"), [(1, 1032), (3, 2880), (4, 3584), (7, 4096)])
def test_few_rows_keep_their_bits_in_the_wider_clusters(monkeypatch, rows, columns):
    def both(x, residual, gains, w):
        out, result = car.matmul_rms_norm(
            x[:, :8], x[:1].repeat(8, 0), then=w, residual=residual, weight=gains
        )
        return out.norm, out.residual, result

    arrays = *random(2, rows, columns), random(columns), random(columns, 512)
    program = compiled(monkeypatch, both, *(a.astype(BF16) for a in arrays))
    assert prefetched(program) == [columns * 512]


@pytest.mark.needs(kernels="cuda", ranks="vmap")
@pytest.mark.parametrize("rows", [1, 16, 64])
def test_a_transposed_bfloat16_weight_is_given(monkeypatch, rows):
    arrays = random(rows, 8192, dtype=BF16), random(768, 8192, dtype=BF16)
    assert prefetched(
        compiled(monkeypatch, lambda x, w: layer(x, w, then_transposed=True), *arrays)
    ) == [768 * 8192]


@pytest.mark.needs(kernels=routes.KERNELS)
@pytest.mark.parametrize("own", [False, True], ids=["one weight", "a weight each"])
def test_a_one_shot_exchange_is_given_its_ranks_weight(monkeypatch, way, ranks, own):
    def step(a, w, then):
        return car.matmul_all_reduce_rms_norm(a, w, AXIS, then=then, strategy="one_shot")[1]

    group, a, w, then = ranks(4), random(4, 2, 8), random(4, 8, H), random(*[4] * own, H, 384)
    arguments = group.put([a, w, then], []) if own else group.put([a, w], [then])
    with group.kernels_ran(2):
        program = compiled_both_ways(monkeypatch, lambda: group.jit(step), *arguments)
    assert prefetched(program) == [H * 384 * (4 if own and way.ranks == "vmap" else 1)]
    total = np.einsum("rmk,rkh->mh", a, w, dtype=np.float64)
    wanted = total / np.sqrt(np.mean(total**2, -1, keepdims=True)) @ then
    wanted = np.broadcast_to(wanted, (4, 2, 384))
    for got in group.fetch(program(*arguments)):
        assert np.abs(got - wanted).max((1, 2)).min() < 0.3


@pytest.mark.needs(kernels=routes.KERNELS, ranks="devices", world=2)
@pytest.mark.parametrize("axes", ["Auto", "Explicit"])
@pytest.mark.parametrize(("rows", "wanted"), [(4, [H * 512]), (64, [H * 512]), (65, [])])
def test_fuse_names_each_devices_weight(monkeypatch, axes, rows, wanted):
    mesh = jax.sharding.Mesh(jax.devices()[:2], AXIS, axis_types=(jax.sharding.AxisType[axes],))
    whole = jax.NamedSharding(mesh, jax.P()) if axes == "Explicit" else None

    def step(a, w, then):
        x = jnp.dot(a, w, out_sharding=whole)
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) @ then

    arrays = (
        random(rows, 1056, dtype=BF16),
        random(1056, H, dtype=BF16),
        random(H, 1024, dtype=BF16),
    )
    specs = jax.P(None, AXIS), jax.P(AXIS), jax.P(None, AXIS)
    arguments = [
        jax.device_put(a, jax.NamedSharding(mesh, s)) for a, s in zip(arrays, specs, strict=True)
    ]
    with jax.set_mesh(mesh):
        program = compiled_both_ways(monkeypatch, lambda: jax.jit(car.fuse(step)), *arguments)
    assert prefetched(program) == wanted and '"jax_custom_ar"' in program.as_text()


@ALONE
@pytest.mark.parametrize(
    ("fn", "shape"),
    [
        pytest.param(lambda x, w: layer(x, w[1]), (3, H, 384), id="a slice"),
        pytest.param(lambda x, w: layer(x, 2 * w), (H, 384), id="computed"),
        pytest.param(
            lambda x, w: jax.lax.scan(lambda x, w: (jax.jit(layer)(x, w), None), x, w)[0],
            (3, H, H),
            id="scan",
        ),
    ],
)
def test_a_weight_that_xla_would_have_to_copy_is_not_given(monkeypatch, fn, shape):
    assert prefetched(compiled(monkeypatch, fn, random(4, H), random(*shape))) == []


@ALONE
def test_a_loops_own_weights_are_given(monkeypatch):
    def steps(x, up, down):
        return jax.lax.fori_loop(0, 3, lambda _, x: layer(layer(x, up), down), x)

    program = compiled(monkeypatch, steps, random(4, H), random(H, 2048), random(2048, H))
    assert prefetched(program) == [H * 2048] * 2


@ALONE
def test_other_calls_and_exports_have_no_such_operand():
    def has_one(rows, columns, following=384):
        text = jax.jit(layer).lower(random(rows, columns), random(columns, following)).as_text()
        assert "@jax_custom_ar" in text
        return " prefetch" in text

    assert has_one(64, H)
    assert not (has_one(65, H) or has_one(64, H - 8) or has_one(64, H, 128))
    export = jax.export.export(
        jax.jit(layer), platforms=["cuda"], disabled_checks=car.EXPORT_CHECKS
    )
    assert 'operands = "x residual"' in export(random(4, H), random(H, 384)).mlir_module()


@EMULATED
@pytest.mark.parametrize(("rows", "columns"), [(1, 2048), (3, 257), (7, 300), (30, 2048)])
def test_the_blocks_prefetch_the_start_of_the_weight_once(rows, columns):
    w = jnp.asarray(random(H, columns))
    emulator.take_prefetches()
    jax.jit(layer)(random(rows, H), w).block_until_ready()
    ranges = emulator.take_prefetches()
    assert ranges[0][0] == w.unsafe_buffer_pointer()
    assert all(one[1] == other[0] for one, other in itertools.pairwise(ranges))
    most = min(w.nbytes, MOST_BYTES, len(ranges) * MOST_BLOCK_BYTES)
    assert most - 128 * len(ranges) < ranges[-1][1] - ranges[0][0] <= most


@EMULATED
@pytest.mark.parametrize(("rows", "blocks"), [(1, 8), (4, 32), (8, 32)])
def test_few_rows_spread_the_prefetch_over_more_blocks(rows, blocks):
    emulator.take_prefetches()
    jax.jit(layer)(random(rows, 2048), random(2048, 512)).block_until_ready()
    assert len(emulator.take_prefetches()) == blocks


@ALONE
def test_a_bad_switch_lists_the_choices(monkeypatch):
    monkeypatch.setenv("JAX_CUSTOM_AR_PREFETCH", "auto")
    with pytest.raises(ValueError, match=r"JAX_CUSTOM_AR_PREFETCH is 'auto'.*1, true, on"):
        jax.jit(layer).lower(random(5, H), random(H, 384))


@EMULATED
def test_a_call_without_a_weight_prefetches_nothing():
    emulator.take_prefetches()
    car.rms_norm(random(64, H)).norm.block_until_ready()
    assert emulator.take_prefetches() == []
