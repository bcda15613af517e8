"""The report's figures, against values that are worked out here."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_custom_ar as car
from jax_custom_ar._fuse._compiled import collectives
from jax_custom_ar._fuse.report import _groups
from jax_custom_ar._planner._cost_model import FITTED
from tests.support.unfused import rms_norm

pytestmark = pytest.mark.filterwarnings("ignore::jax_custom_ar.NothingFusedWarning")
with_and_without_kernels = pytest.mark.needs(
    kernels=("plain", "emulated"), ranks="devices", world=8
)
ROWS, H = 8, 128
BYTES = ROWS * H * 2


@pytest.fixture
def mesh():
    mesh = Mesh(np.reshape(jax.devices()[:8], (2, 4)), ("dp", "tp"))
    with jax.set_mesh(mesh):
        yield mesh


def array(mesh, shape, *spec):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=NamedSharding(mesh, P(*spec)))


def report_on_ranks(mesh, body, **options):
    """Each device gives `body` an array of BYTES."""
    spec = P(("dp", "tp"))
    fn = jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return car.fuse(fn, **options).report(array(mesh, (8 * ROWS, H), *spec))


def layer_arguments(mesh):
    shapes = (2 * ROWS, H), (H, 4 * H), (4 * H, H)
    specs = ("dp",), (None, "tp"), ("tp",)
    return [array(mesh, shape, *spec) for shape, spec in zip(shapes, specs, strict=True)]


def layer(x, up, down):
    return rms_norm(x + jnp.tanh(x @ up) @ down)


def chain(x):
    return rms_norm(lax.psum(x, "tp"))


def figures(site):
    return site.kind, site.axes, site.nbytes, site.runs, site.exchanged_by


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"test_report.py:{first + next(i for i, s in enumerate(lines) if text in s)}:"


def one_shot_saving_us(nbytes):
    """Among four H100s, for a sum with a norm."""
    ours, theirs = FITTED["hopper", "one_shot"][4], FITTED["hopper", "psum_small"][4]
    norm = 2 + 2 * nbytes / 3e6
    return theirs.us(1.5 * nbytes) + norm - ours.us(3 * nbytes)


@with_and_without_kernels
def test_every_kind_has_its_axis_bytes_and_runs(mesh):
    def inner(x, _):
        return lax.all_to_all(chain(x) * x, "tp", 0, 0, tiled=True), None

    def outer(x, _):
        x = lax.ppermute(x, "dp", [(0, 1), (1, 0)])
        return lax.scan(inner, x, length=5)[0], None

    def body(x):
        x = lax.all_gather(lax.scan(outer, x, length=3)[0], ("dp", "tp"), tiled=True)
        return lax.psum_scatter(jnp.sin(x), "dp", tiled=True)

    report = report_on_ranks(mesh, body)
    assert sorted(map(figures, report.collectives)) == [
        ("all-gather", ("dp", "tp"), 8 * BYTES, 1, "xla"),
        ("all-reduce", ("tp",), BYTES, 15, "ours"),
        ("all-to-all", ("tp",), BYTES, 15, "xla"),
        ("collective-permute", ("dp",), BYTES, 3, "xla"),
        ("reduce-scatter", ("dp",), 8 * BYTES, 1, "xla"),
    ]
    assert all(site.reason or site.steps for site in report.collectives)
    assert [*map(figures, report.fused)] == [("all-reduce", ("tp",), BYTES, 15, "ours")]
    assert report.share_ours == pytest.approx(15 / (8 + 15 + 15 + 3 + 8))
    assert report.projected_saving_us == pytest.approx(15 * one_shot_saving_us(BYTES))
    assert str(report).splitlines()[-2:] == [
        "Ours: 30.6% of the bytes, 30 KiB of 98 KiB a call.",
        f"Projected saving: {15 * one_shot_saving_us(BYTES):.3g} µs a call.",
    ]


@with_and_without_kernels
@pytest.mark.parametrize("strategy", ["auto", "two_shot"])
def test_the_programs_own_calls_are_ours_and_keep_their_kind(mesh, strategy):
    def body(x):
        x = x * car.all_reduce(x, "dp", strategy=strategy)
        x = x * car.all_reduce_rms_norm(x, "tp", shard_residual=True, strategy=strategy).norm
        x = car.reduce_scatter(x, "tp", tiled=True, strategy=strategy)
        return car.rms_norm_all_gather(jnp.sin(x), "tp", strategy=strategy).norm

    report = report_on_ranks(mesh, body)
    assert [*map(figures, report.collectives)] == [
        ("all-reduce", ("dp",), BYTES, 1, "ours"),
        ("all-reduce", ("tp",), BYTES, 1, "ours"),
        ("reduce-scatter", ("tp",), BYTES, 1, "ours"),
        ("all-gather", ("tp",), BYTES, 1, "ours"),
    ]
    assert [site.operand for site in report.collectives] == [
        f"bfloat16[{rows},{H}]" for rows in (ROWS, ROWS, ROWS // 4, ROWS)
    ]
    assert report.collectives[0].exchange == {"auto": "one_shot"}.get(strategy, strategy)
    assert line_of(body, "reduce_scatter") in report.collectives[2].source
    assert report.share_ours == 1 and not report.missed


def test_a_flax_layer_has_the_users_line_in_both_passes(mesh):
    graph, state = nnx.split(
        nnx.eval_shape(lambda: nnx.Linear(H, H, use_bias=False, rngs=nnx.Rngs(0)))
    )

    def loss(x, up, down):
        def linear(w):
            return nnx.merge(graph, jax.tree.map(lambda _: w, state))

        @jax.checkpoint
        def block(x, _):
            inner = linear(up)(rms_norm(x))
            return jnp.sin(linear(down)(jnp.tanh(inner))), None

        return lax.scan(block, x, length=3)[0]

    def step(x, *weights):
        y, pull = jax.vjp(lambda x: loss(x, *weights), x)
        return pull(y)

    report = car.fuse(step).report(*layer_arguments(mesh))
    found = sorted(report.collectives, key=lambda site: (site.backward, site.recomputed))
    passes = [(False, False, "(down)"), (True, False, "(up)"), (True, True, "(down)")]
    for site, (backward, recomputed, text) in zip(found, passes, strict=True):
        assert (site.backward, site.recomputed) == (backward, recomputed)
        assert line_of(loss, text) in site.source
        assert figures(site)[:4] == ("all-reduce", ("tp",), BYTES, 3)
    assert {site.source for site in report.fused + report.missed} == {s.source for s in found}


@with_and_without_kernels
@pytest.mark.filterwarnings("ignore::jax_custom_ar.FallbackWarning")
@pytest.mark.parametrize(
    ("link", "strategy", "kind", "by"),
    [
        ("pcie", "auto", "all-reduce", "xla"),
        ("pcie", "two_shot", "all-reduce", "ours"),
        ("none", "two_shot", "all-gather", "xla"),
    ],
)
def test_it_follows_the_declared_topology(mesh, link, strategy, kind, by):
    with car.declare_topology(car.Topology(4, link)):
        report = car.fuse(layer, strategy=strategy).report(*layer_arguments(mesh))
    (compiled,), (traced,) = report.collectives, report.fused + report.missed
    assert (compiled.kind, compiled.exchanged_by, traced.exchanged_by) == (kind, by, by)
    assert report.share_ours == (by == "ours")
    assert f"'{link}', as declared" in str(report)
    # Over PCIe both move the same bytes at one rate, with latencies of 20 and 16 µs.
    assert report.projected_saving_us == pytest.approx((by == "ours") * (4 + 2 + 2 * BYTES / 3e6))


def test_a_helpers_sums_each_have_the_reason_of_their_own_caller(mesh):
    def times(x, w):
        return x @ w

    def fn(x, w):
        return jnp.tanh(y := times(x, w[:, :2])), jnp.cos(times(x * y.max(), w[:, 2:]))

    shapes = (1 << 23, 4), (4, 6)
    args = array(mesh, shapes[0], None, "tp"), array(mesh, shapes[1], "tp")
    reasons = {site.nbytes >> 23: site.reason for site in car.fuse(fn).report(*args).collectives}
    assert "tanh" in reasons[4] and "cos" not in reasons[4] and "tanh" not in reasons[8]


def test_a_declaration_for_other_groups_is_not_passed_over_in_silence(mesh):
    with car.declare_topology(car.Topology(8, "pcie")):
        report = report_on_ranks(mesh, chain)
    assert report.share_ours == 1
    assert "'nvswitch', an assumption: the declared topology has 8 ranks" in str(report)


def test_a_program_that_is_not_compiled_follows_the_topology_and_has_no_totals():
    mesh = AbstractMesh((2, 4), ("dp", "tp"))
    for link, by in ("nvswitch", "ours"), ("none", "xla"):
        with car.declare_topology(car.Topology(4, link)):
            report = report_on_ranks(mesh, chain, strategy="one_shot")
        (site,) = report.fused
        assert (site.exchanged_by, site.runs, site.nbytes) == (by, None, None)
        assert report.share_ours is report.projected_saving_us is None
        assert line_of(chain, "psum") in str(report) and str(report).endswith(report.note)


def test_a_saving_needs_a_model_of_the_link_or_a_tuning_table(mesh):
    timings = {"psum": {BYTES: 50.0, 2 * BYTES: 60.0}, "one_shot": {BYTES: 30.0, 2 * BYTES: 35.0}}
    table = car.Tuning.from_measurements("card", 4, "shared_gpu", timings)
    for tuning, saving, said in (None, None, "unknown"), (table, 20, "20 µs"):
        with car.declare_topology(car.Topology(4, "shared_gpu", card="card", tuning=tuning)):
            report = report_on_ranks(mesh, chain)
        assert report.projected_saving_us == saving and f"saving: {said}" in str(report)


def test_runs_that_depend_on_the_data_are_not_guessed(mesh):
    def body(x):
        five = functools.partial(lax.fori_loop, 0, 5, lambda _, x: chain(x))
        x = lax.while_loop(lambda x: x.sum() < 9, five, x)
        return lax.cond(x.sum() < 9, lambda x: lax.pmax(x, "dp"), jnp.sin, x)

    report = report_on_ranks(mesh, body)
    assert {(site.axes, site.runs, site.count, site.within) for site in report.collectives} == {
        (("tp",), None, 5, "a loop of unknown length"),
        (("dp",), None, 1, "a branch"),
    }
    assert "5 in a loop of unknown length" in str(report) and "count one pass" in str(report)


def test_eighty_unrolled_layers_print_as_one(mesh):
    def printed(layers):
        def body(x):
            for _ in range(layers):
                x = lax.all_to_all(chain(x), "tp", 0, 0, tiled=True)
            return x

        report = report_on_ranks(mesh, body)
        assert len(report.collectives) == 2 * len(report.fused) == 2 * layers
        return str(report).splitlines()

    one, eighty = printed(1), printed(80)
    assert len(eighty) == len(one) and sum(" 80 " in row for row in eighty[1:]) == 2


# In the forms of XLA's compiler for GPUs.
ON_GPUS = """HloModule jit_f, is_scheduled=true, num_partitions=8

%wrapped (p: f32[8,4]) -> f32[8,4] {
  ROOT %a2a = f32[8,4]{1,0} all-to-all(%p), replica_groups=[2,4]<=[8], dimensions={0}
}

%command_buffer (p: bf16[2,4]) -> bf16[8,4] {
  %ag = ((bf16[2,4]{1,0}, s8[2]{0}), (bf16[8,4]{1,0:S(1)}, s8[8]{0})) all-gather-start(%p, %q), \
replica_groups=[2,4]<=[8], dimensions={0}
  ROOT %agd = (bf16[8,4]{1,0}, s8[8]{0}) all-gather-done(%ag)
}

%body (p: (s32[], f32[8,4])) -> (s32[], f32[8,4]) {
  %call = bf16[8,4]{1,0} call(%x), to_apply=%command_buffer
  %rs = ((f32[8,4]{1,0}), f32[4,4]{1,0}) reduce-scatter-start(%x), \
replica_groups={{0,4},{1,5},{2,6},{3,7}}, dimensions={0}, to_apply=%add
  %rsd = f32[4,4]{1,0} reduce-scatter-done(%rs)
  %as = ((f32[8,4]{1,0}), f32[8,4]{1,0}) async-start(%x), calls=%wrapped
  %asd = f32[8,4]{1,0} async-done(%as), calls=%wrapped
}

%condition (p: (s32[], f32[8,4])) -> pred[] {
  %ar = (f8e4m3fn[16]{0}, pred[]) all-reduce-start(%x, %y), replica_groups={}, to_apply=%add
  %ard = (f8e4m3fn[16]{0}, pred[]) all-reduce-done(%ar)
}

ENTRY %main (p: f32[8,4]) -> f32[8,4] {
  %call.1 = bf16[8,4]{1,0} call(%x), to_apply=%command_buffer
  %cp = (f16[3]{0}, f16[3]{0}, u32[], u32[]) collective-permute-start(%x), \
source_target_pairs={{0,1},{1,0}}
  %cpd = f16[3]{0} collective-permute-done(%cp)
  ROOT %while = (s32[], /*index=1*/f32[8,4]{1,0}) while(%t), condition=%condition, body=%body, \
backend_config={"known_trip_count":{"n":"7"},"known_init_step":{"init":"0","step":"1"}}
}
"""


def test_asynchronous_collectives_and_command_buffers_count_once():
    assert [(c.kind, c.world, c.nbytes, c.runs.times) for c in collectives(ON_GPUS)] == [
        ("all-to-all", 4, 8 * 4 * 4, 7),
        ("all-gather", 4, 8 * 4 * 2 + 8, 7 + 1),
        ("reduce-scatter", 2, 8 * 4 * 4, 7),
        ("all-reduce", 8, 16 + 1, 7 + 1),
        ("collective-permute", 2, 3 * 2, 1),
    ]


@pytest.mark.parametrize(
    ("spelling", "groups", "axes"),
    [
        ("[4,2]<=[2,4]T(1,0)", "04 15 26 37", ("dp",)),
        ("mesh['axis_0'=2,'axis_1'=4,'axis_2'=1] {'axis_1'}", "0123 4567", ("tp",)),
        ("mesh['a'=2,'b'=2,'c'=2] {'a','c'}", "0145 2367", ("dp", "tp")),
        ("mesh['a'=8] {'a':(1)2}", "04 15 26 37", ("dp",)),
        ("mesh['a'=8] {'a':(2)2}", "02 13 46 57", ("tp",)),
        ("mesh['a'=4,'b'=2], device_ids=([2,4]T(1,0)) {'b'}", "04 15 26 37", ("dp",)),
        ("mesh['a'=2,'b'=4], device_ids=(7,6,5,4,3,2,1,0) {'b'}", "7654 3210", ("tp",)),
        ("unheard_of<8>", "", ()),
    ],
)
def test_each_spelling_of_groups_gives_its_axes(spelling, groups, axes):
    found = _groups.read(f"all-reduce(%x), replica_groups={spelling}, to_apply=%add", 8)
    assert found == tuple(tuple(map(int, group)) for group in groups.split())
    assert _groups.axes_of(found, [AbstractMesh((2, 4), ("dp", "tp"))]) == axes
