import dataclasses
import itertools
from pathlib import Path

import pytest

from benchmarks import fit_cost_model
from jax_custom_ar._planner import _cost_model
from jax_custom_ar._planner._cost_model import predict_us
from jax_custom_ar._planner._exchanges import EXCHANGES, STRATEGIES, by_id, check_strategy
from jax_custom_ar._planner._links import LINKS
from jax_custom_ar._planner._route import Place, route
from jax_custom_ar._planner._strategies import Request
from jax_custom_ar._planner._topology import Topology
from jax_custom_ar._planner._tuning import Tuning

ROOT = Path(__file__).parents[2]
SAMPLE = Tuning.load(ROOT / "tests" / "data" / "tuning_v1.json")
ROW = 8192  # Bytes in a row of plan()'s message.

HGX = Topology(8, "nvswitch")
MULTICAST = Topology(8, "nvswitch", multicast=True)
PCIE = Topology(4, "pcie")
SOCKETS = Topology(4, "pcie", islands=((0, 1), (2, 3)))
NO_PEERS = Topology(4, "none", "rank 2 could not import")
TUNED_PCIE = dataclasses.replace(PCIE, card="Example GPU", tuning=SAMPLE)
TUNED_HGX = dataclasses.replace(MULTICAST, card="Example GPU", tuning=SAMPLE)
SHARDED = {"shard_residual": True, "gathered_row_bytes": ROW}
EXACT_NAMES = ("deterministic", "one_shot", "one_shot_pull", "two_shot")


def plan(topology, strategy="auto", rows=1, variable="auto", **options):
    request = Request(strategy, variable, rows=rows, columns=4096, world=topology.world, **options)
    return route(request, Place(topology=topology))


def wire_bytes(exchange, world, request):
    return by_id(exchange).wire_bytes(world, request)


def tuned(topology, **us):
    timings = {exchange: {1: time, 2**30: time} for exchange, time in us.items()}
    tuning = Tuning.from_measurements("", topology.world, topology.link, timings)
    return dataclasses.replace(topology, tuning=tuning)


@pytest.mark.parametrize(
    ("topology", "strategy", "rows", "options", "exchange"),
    [
        (HGX, "auto", 1, {}, "one_shot"),
        (HGX, "auto", 16, {}, "one_shot"),
        (HGX, "auto", 64, {}, "two_shot"),
        (HGX, "auto", 256, {}, "two_shot"),
        (HGX, "auto", 4096, {}, "two_shot"),
        (HGX, "auto", 4096, SHARDED, "two_shot"),
        (tuned(HGX, two_shot=1, psum=2), "auto", 4096, {}, "two_shot"),
        (tuned(HGX, two_shot=2, psum=1), "auto", 4096, SHARDED, "psum"),
        (tuned(HGX, two_shot=1), "auto", 2**17, {"epilogue": False}, "psum"),
        (tuned(HGX, two_shot=101, psum=100), "auto", 1, {}, "psum"),
        (HGX, "auto", 2**17, {"epilogue": False}, "psum"),
        (HGX, "auto", 2**17, {"epilogue": False, "vmap": True}, "pipelined"),
        (HGX, "deterministic", 2**17, {"epilogue": False}, "pipelined"),
        (HGX, "auto", 1, SHARDED, "two_shot"),
        (HGX, "xla", 1, {}, "psum"),
        (HGX, "one_shot_pull", 4096, {}, "one_shot_pull"),
        (HGX, "fp8_wire", 1, {}, "fp8_wire"),
        (Topology(2, "nvlink"), "auto", 256, {}, "one_shot"),
        (Topology(72, "nvswitch", spans_nodes=True), "auto", 1, {}, "one_shot"),
        (Topology(73, "nvswitch"), "auto", 1, {}, "psum"),
        (Topology(73, "nvswitch"), "deterministic", 1, {}, "all_gather"),
        (Topology(73, "shared_gpu"), "auto", 1, {"vmap": True}, "all_gather"),
        (NO_PEERS, "auto", 1, {}, "psum"),
        (NO_PEERS, "deterministic", 1, {}, "all_gather"),
        (PCIE, "auto", 1, {}, "psum"),
        (Topology(4, "unknown"), "auto", 1, {}, "psum"),
        (PCIE, "deterministic", 1, {}, "one_shot"),
        (PCIE, "deterministic", 128, {}, "two_shot"),
        (MULTICAST, "auto", 256, {}, "two_shot"),
        (MULTICAST, "multicast", 1, {}, "multicast_one_shot"),
        (MULTICAST, "multicast", 1, {"vmap": True}, "multicast_one_shot"),
        (MULTICAST, "multicast", 128, {}, "multicast_two_shot"),
        (MULTICAST, "multicast", 1, SHARDED, "multicast_two_shot"),
        (SOCKETS, "fp8_wire", 128, {}, "fp8_wire_islands"),
        (SOCKETS, "fp8_wire", 128, SHARDED, "fp8_wire"),
        (dataclasses.replace(SOCKETS, link="nvswitch"), "fp8_wire", 128, {}, "fp8_wire"),
        (Topology(4, "pcie", islands=((0,), (1, 2, 3))), "fp8_wire", 128, {}, "fp8_wire"),
        (Topology(2, "pcie", islands=((0,), (1,))), "fp8_wire", 128, {}, "fp8_wire"),
        (tuned(SOCKETS, fp8_wire=1, fp8_wire_islands=2), "fp8_wire", 128, {}, "fp8_wire"),
        (TUNED_PCIE, "auto", 1, {}, "one_shot"),
        (TUNED_PCIE, "auto", 128, {}, "two_shot"),
        (TUNED_PCIE, "auto", 8192, {}, "psum"),
        (TUNED_PCIE, "deterministic", 8192, {}, "two_shot"),
        (TUNED_HGX, "auto", 1, {}, "one_shot"),  # Multicast leads by less than the noise.
        (TUNED_HGX, "auto", 128, {}, "multicast_two_shot"),
        (TUNED_HGX, "deterministic", 128, {}, "two_shot"),
        (dataclasses.replace(TUNED_HGX, multicast=False), "auto", 128, {}, "two_shot"),
        (tuned(HGX, one_shot=9, one_shot_pull=5), "auto", 1, {}, "one_shot_pull"),
        (tuned(HGX, two_shot=9, all_gather=5), "deterministic", 1, {}, "all_gather"),
        (tuned(PCIE, one_shot=1, psum=9), "auto", 1, SHARDED, "psum"),
        (tuned(HGX, psum=1), "auto", 1, {}, "one_shot"),
    ],
)
def test_choice(topology, strategy, rows, options, exchange):
    chosen = plan(topology, strategy, rows, **options)
    assert (chosen.exchange, chosen.fallback) == (exchange, False)


@pytest.mark.parametrize(
    ("topology", "strategy", "instead", "reason"),
    [
        (NO_PEERS, "one_shot", "all_gather", "rank 2 could not import"),
        (NO_PEERS, "fp8_wire", "xla", "rank 2 could not import"),
        (NO_PEERS, "multicast", "xla", "rank 2 could not import"),
        (Topology(73, "nvswitch"), "two_shot", "all_gather", "up to 72 ranks"),
        (Topology(8, "nvswitch", multicast_reason="no bind"), "multicast", "one_shot", "no bind"),
        (PCIE, "multicast", "xla", "no multicast"),
    ],
)
def test_fallback(topology, strategy, instead, reason):
    for chosen in (plan(topology, strategy), plan(topology, variable=strategy)):
        assert (chosen.strategy, chosen.fallback) == (instead, True)
        assert reason in chosen.reason
        assert strategy in chosen.reason


def test_the_variable_replaces_only_auto():
    assert plan(HGX, variable="two_shot").strategy == "two_shot"
    assert plan(HGX, "deterministic", variable="xla").strategy == "one_shot"
    sharded = plan(HGX, variable="one_shot", **SHARDED)
    assert (sharded.strategy, sharded.fallback) == ("two_shot", False)
    assert "JAX_CUSTOM_AR_STRATEGY=one_shot gives way" in sharded.reason


@pytest.mark.parametrize("topology", [HGX, PCIE, SOCKETS, TUNED_PCIE])
def test_fp8_wire_from_the_variable_only_where_it_gains(topology):
    small = plan(topology, variable="fp8_wire")
    assert (small.exchange, small.fallback) == (plan(topology).exchange, False)
    assert plan(topology, rows=4096, variable="fp8_wire").strategy == "fp8_wire"


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("world", [1, 2, 3, 6, 16, 72, 73])
def test_rules_hold_everywhere(link, world):
    flag = (False, True)
    for name, by_variable, rows, shard, vmap, multicast, is_tuned in itertools.product(
        STRATEGIES, flag, (0, 1, 5, 4096), flag, flag, flag, flag
    ):
        if (shard and name.startswith("one_shot") and not by_variable) or (
            multicast and link == "none"
        ):
            continue
        topology = Topology(world, link, multicast=multicast)
        if is_tuned:  # The less exact, the faster.
            topology = tuned(topology, **{e: 19 - i for i, e in enumerate([*EXCHANGES][:-1])})
        strategy, variable = ("auto", name) if by_variable else (name, "auto")
        chosen = plan(topology, strategy, rows, variable, vmap=vmap, **(SHARDED if shard else {}))

        assert (chosen.exchange == "none") == (world == 1 or rows == 0)
        assert chosen.strategy in {*STRATEGIES, "all_gather"} - {"auto"}
        if name in EXACT_NAMES or (name == "auto" and vmap):
            assert chosen.exact
        if link == "none" or world > 72:
            assert chosen.exchange in ("none", "psum", "all_gather")
        if shard:
            assert "one_shot" not in chosen.exchange
        if chosen.strategy == "fp8_wire":
            assert name == "fp8_wire"
        if chosen.strategy == "multicast":
            assert multicast
            assert name == "multicast" or is_tuned
        if chosen.fallback:
            assert name not in ("auto", "deterministic", "xla", chosen.strategy)
        if link == "shared_gpu" and not is_tuned:
            twin = dataclasses.replace(topology, link="nvswitch")
            options = SHARDED if shard else {}
            assert chosen == plan(twin, strategy, rows, variable, vmap=vmap, **options)


@pytest.mark.parametrize(
    ("exchange", "sent"),
    [
        ("none", 0),
        ("one_shot", 3 * 8 * ROW),
        ("one_shot_pull", 3 * 8 * ROW),
        ("all_gather", 3 * 8 * ROW),
        ("two_shot", 12 * ROW),
        ("psum", 12 * ROW),
        ("multicast_one_shot", 8 * ROW),
        ("multicast_two_shot", 10 * ROW),
        ("fp8_wire", 12 * (4096 + 128)),
        ("fp8_wire_islands", 12 * (4096 + 128)),
    ],
)
def test_wire_bytes_of_an_even_message(exchange, sent):
    assert wire_bytes(exchange, 4, Request(rows=8, columns=4096)) == sent
    if exchange != "none":
        assert by_id(exchange).sent_per_byte(4) * 8 * ROW == sent


@pytest.mark.parametrize("world", [2, 3, 4, 6, 16])
@pytest.mark.parametrize("rows", [0, 1, 5, 7, 129])
def test_wire_bytes_against_a_count_of_rows(world, rows):
    def busiest(owner, owners, scattered, gathered):
        return max(
            sum(gathered if owner(row) == rank else scattered for row in range(rows))
            for rank in range(owners)
        )

    plain, fp8, peers = 8208, 257 * 16 + 9 * 16, world - 1
    request = Request(rows=rows, columns=4099)
    for exchange, size in (("two_shot", plain), ("fp8_wire", fp8)):
        expected = busiest(lambda row: row % world, world, size, peers * size)
        assert wire_bytes(exchange, world, request) == expected
        for given, padded in ((2300, 2304), (12297, 12304)):
            sharded = dataclasses.replace(request, shard_residual=True, gathered_row_bytes=given)
            expected = busiest(lambda row: row // -(-rows // world), world, size, peers * padded)
            assert wire_bytes(exchange, world, sharded) == expected
    if world >= 4:
        half = world // 2
        expected = busiest(lambda row: row % half, half, fp8, half * fp8)
        assert wire_bytes("fp8_wire_islands", world, request) == expected


def test_a_sharded_residual_saves_wire_bytes():
    def share(row_bytes):
        sharded = plan(HGX, "two_shot", 256, shard_residual=True, gathered_row_bytes=row_bytes)
        return sharded.wire_bytes / plan(HGX, "two_shot", 256).wire_bytes

    assert share(4096) == 0.75  # FP8
    assert share(4096 // 2 + 4096 // 16) == 0.640625  # NVFP4


def test_plans_read_well():
    assert str(plan(HGX, "two_shot", 8)) == (
        "two_shot (exact), 114,688 bytes sent by a rank: strategy='two_shot' was given"
    )
    assert str(plan(SOCKETS, "fp8_wire")).startswith("fp8_wire (fp8_wire_islands, lossy)")
    assert "from the tuning table: one_shot 5.0 us" in plan(TUNED_PCIE).reason
    assert "projected: one_shot" in plan(HGX).reason


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"strategy": "ring"}, "strategy is 'ring'; use one of auto"),
        ({"strategy": "one_shot", "shard_residual": True}, "use 'two_shot'"),
    ],
)
def test_bad_strategies(fields, message):
    with pytest.raises(ValueError, match=message):
        check_strategy(**fields)


def test_the_fit_reproduces_the_constants_and_the_documented_error():
    assert fit_cost_model.fit() == _cost_model.FITTED
    page = (ROOT / "docs" / "strategies.md").read_text(encoding="utf-8")
    for row in fit_cost_model.error_table():
        assert row in page


@pytest.mark.parametrize("exchange", EXCHANGES)
@pytest.mark.parametrize("card", ["NVIDIA H100 80GB HBM3", "NVIDIA GB200"])
def test_projections_grow_with_size_and_ranks(exchange, card):
    node = Topology(8, "nvswitch", card=card)
    for world in (2, 3, 6, 16, 72):
        times = [predict_us(exchange, world, 4**power, node) for power in range(16)]
        assert 0 < times[0] < times[-1]
        assert times == sorted(times)
    latencies = [predict_us(exchange, world, 0, node) for world in range(1, 73)]
    assert latencies == sorted(latencies)


def test_the_card_selects_the_constants():
    def large(card):
        return predict_us("two_shot", 8, 2**24, Topology(8, "nvswitch", card=card))

    assert large("NVIDIA B200") == large("NVIDIA GB300") < large("NVIDIA GH200") == large("")
    with pytest.raises(ValueError, match="exchange is 'xla'"):
        predict_us("xla", 8, 1, HGX)
