"""A decode step's call is given the next product's weight, and brings its start into the cache."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_custom_ar as car
from jax_custom_ar._rules import _hook, _next_weights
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


def layer(x, w):
    return car.rms_norm(x).norm @ w


def prefetched(compiled):
    """How many elements each call's last operand has, or None where that is still its x."""
    found = []
    for line in compiled.as_text().splitlines():
        if '"jax_custom_ar"' in line and ' prefetch"' in line:
            operands = re.findall(r"%[\w.-]+", re.search(r"custom-call\((.*?)\)", line)[1])
            sizes = re.search(r"\[([\d,]*)\][^\[]*$", re.search(r"constraints=(.*?)\}\},", line)[1])
            elements = np.prod([*map(int, sizes[1].split(","))])
            found.append(None if operands[-1] == operands[0] else elements)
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
        out = car.rms_norm(x, residual=residual, weight=gains)
        return out.norm, out.residual, out.norm @ w

    arrays = *random(2, rows, columns), random(columns), random(columns, 512)
    dtype = BF16 if jax.default_backend() == "gpu" else F32  # A CPU widens the weight first.
    program = compiled(monkeypatch, both, *(a.astype(dtype) for a in arrays))
    assert prefetched(program) == [columns * 512]


@pytest.mark.needs(kernels="cuda", ranks="vmap")
@pytest.mark.parametrize("rows", [1, 16, 64])
def test_a_transposed_bfloat16_weight_is_found(monkeypatch, rows):
    arrays = random(rows, 8192, dtype=BF16), random(768, 8192, dtype=BF16)
    assert prefetched(compiled(monkeypatch, lambda x, w: layer(x, w.T), *arrays)) == [768 * 8192]


@ALONE
def test_each_call_in_a_loop_has_its_own_weight(monkeypatch):
    def steps(x, up, down):
        return lax.fori_loop(
            0, 3, lambda _, x: layer(layer(layer(x, up), down)[:, :H], up)[:, :H], x
        )

    program = compiled(monkeypatch, steps, random(4, H), random(H, 2048), random(2048, 1536))
    assert prefetched(program) == [H * 2048, 2048 * 1536, H * 2048]


@pytest.mark.needs(kernels=routes.KERNELS, ranks=("devices", "processes"))
def test_a_one_shot_exchange_is_given_its_ranks_weight(monkeypatch, ranks):
    def step(x, w):
        return car.all_reduce_rms_norm(x, AXIS, strategy="one_shot").norm @ w

    group = ranks(4)
    arguments = group.put([random(4, 2, H)], [random(H, 384)])
    with group.kernels_ran(2):
        program = compiled_both_ways(monkeypatch, lambda: group.jit(step), *arguments)
    assert prefetched(program) == [H * 384]


@ALONE
@pytest.mark.parametrize(
    ("fn", "shape"),
    [
        pytest.param(lambda x, w: car.rms_norm(x).norm, (H, 384), id="nothing follows"),
        pytest.param(layer, (H, 128), id="small"),
        pytest.param(lambda x, w: layer(x, w[1]), (3, H, 384), id="a slice"),
        pytest.param(
            lambda x, w: lax.scan(lambda x, w: (layer(x, w), None), x, w)[0], (3, H, H), id="scan"
        ),
        pytest.param(
            lambda x, w: w[jnp.argmax(car.rms_norm(x).norm, -1)], (H, 384), id="a look-up"
        ),
    ],
)
def test_only_a_large_weight_that_is_read_whole_is_given(monkeypatch, fn, shape):
    assert prefetched(compiled(monkeypatch, fn, random(4, H), random(*shape))) == [None]


@ALONE
def test_other_calls_and_exports_have_no_such_operand():
    def has_one(rows, columns):
        text = jax.jit(layer).lower(random(rows, columns), random(columns, 384)).as_text()
        assert "@jax_custom_ar" in text
        return 'operands = "x prefetch"' in text

    assert [has_one(64, H), has_one(65, H), has_one(64, H - 8)] == [True, False, False]
    checks = [jax.export.DisabledSafetyCheck.custom_call("jax_custom_ar")]
    export = jax.export.export(jax.jit(layer), platforms=["cuda"], disabled_checks=checks)
    text = export(random(4, H), random(H, 384)).mlir_module()
    assert 'operands = "x"' in text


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


@EMULATED
def test_a_call_without_a_weight_prefetches_nothing():
    emulator.take_prefetches()
    car.rms_norm(random(64, H)).norm.block_until_ready()
    assert emulator.take_prefetches() == []


@pytest.mark.needs(kernels=routes.KERNELS, ranks="devices", world=2)
def test_a_call_that_awaits_the_partitioner_is_given_its_share(monkeypatch):
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("model",))
    x = jax.device_put(random(4, H), jax.NamedSharding(mesh, jax.P()))
    w = jax.device_put(random(H, 768), jax.NamedSharding(mesh, jax.P(None, "model")))
    assert prefetched(compiled_both_ways(monkeypatch, lambda: jax.jit(layer), x, w)) == [H * 384]


def name_of(program):
    """A serialised module starts with a tag, its name's length, and that name."""
    return program[2 : 2 + program[1]].decode()


@pytest.fixture
def shown(monkeypatch):
    """The names of the programs that XLA shows the pass. On a GPU, its autotuner adds trials."""
    names = []
    monkeypatch.setattr(_next_weights, "link", lambda program: names.append(name_of(program)))
    return names


@ALONE
def test_other_programs_do_not_go_through_the_hook(shown):
    def other():
        return jnp.arange(3) * 5

    def ahead_of_time(x, w):
        jax.jit(other).lower().compile()
        return layer(x, w)

    lowered = jax.jit(ahead_of_time).lower(random(4, H), random(H, 384))
    jax.jit(other).lower().compile()
    assert shown == []
    lowered.compile()
    jax.clear_caches()
    jax.jit(other).lower().compile()
    assert [name for name in shown if name.startswith("jit_")] == ["jit_ahead_of_time"]


@ALONE
@pytest.mark.parametrize(("limit", "hooked"), [(3, False), (100, True)])
def test_nor_does_one_whose_constants_could_overflow_it(monkeypatch, shown, limit, hooked):
    def captures(x, w):
        return layer(x, w) * np.arange(4, dtype=F32)[:, None]

    monkeypatch.setattr(_hook, "_MOST_CONSTANT_VALUES", limit)
    jax.jit(captures)(random(4, H), random(H, 384))
    assert bool(shown) == hooked


@ALONE
def test_a_compile_that_fails_takes_the_hook_away(monkeypatch):
    refused = []

    def refuse(program):
        if name_of(program).startswith("jit_"):
            refused.append(name_of(program))
            raise ValueError("refused by the test")

    def asks(x, w):
        return layer(x, w)

    def afterwards(x):
        return x * 6

    monkeypatch.setattr(_next_weights, "link", refuse)
    with pytest.raises(jax.errors.JaxRuntimeError):
        jax.jit(asks).lower(random(4, H), random(H, 384)).compile()
    assert jax.jit(afterwards)(2) == 12
    assert refused == ["jit_asks"]


@ALONE
def test_an_operand_that_only_repeats_x_is_left_alone():
    def both(x, row, w, half):
        return car.rms_norm(row, weight=row).norm @ half, layer(x, w)

    row, half = random(512), random(512, 1024)
    got, _ = jax.jit(both)(random(4, H), row, random(H, 384), half)
    alone = jax.jit(lambda row, half: car.rms_norm(row, weight=row).norm @ half)(row, half)
    np.testing.assert_allclose(got, alone, rtol=1e-5, atol=1e-4)
