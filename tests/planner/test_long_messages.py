"""Long messages: when the planner takes the pipelined exchange, and when it leaves them to XLA."""

import pytest

import jax_custom_ar as car
from jax_custom_ar._planner._route import Place, route
from jax_custom_ar._planner._strategies import Request
from tests.support.cases import Case, favouring
from tests.support.lowering import custom_calls, lower_for_cuda


def plan(
    strategy="two_shot", rows=2048, columns=8192, world=8, tuning=None, multicast=False, **more
):
    link = more.pop("link", "nvswitch")
    request = {name: more.pop(name, True) for name in ("pipelines", "epilogue")}
    request |= {"rows": rows, "columns": columns}
    topology = car.Topology(world, link, tuning=tuning, multicast=multicast)
    place = Place(topology=topology, **{"multiprocessors": 24} | more)
    return route(Request(strategy, world=world, **request), place)


@pytest.mark.parametrize("world", [2, 4, 8])
@pytest.mark.parametrize("strategy", ["two_shot", "deterministic"])
def test_a_long_message_on_few_multiprocessors_is_pipelined(strategy, world):
    chosen = plan(strategy, world=world)
    assert (chosen.strategy, chosen.exchange, chosen.exact) == ("two_shot", "pipelined", True)
    assert chosen.multiprocessors == 48


@pytest.mark.parametrize(
    "change",
    [
        {"multiprocessors": 132},
        {"multiprocessors": None},
        {"rows": 128},
        {"columns": 8196},
        {"columns": 16384},
        {"columns": 512, "rows": 16384},
        {"pipelines": False},
        {"workspace_bytes": 32 << 20},
        {"world": 16},
    ],
    ids=str,
)
def test_anything_else_polls(change):
    chosen = plan(**change)
    assert (chosen.exchange, chosen.multiprocessors) == ("two_shot", 0)


def test_with_a_whole_gpu_only_the_longest_light_calls_are_pipelined():
    whole = {"multiprocessors": 132, "rows": 4096}
    assert plan(**whole).exchange == "two_shot"
    assert plan(**whole, epilogue=False).exchange == "pipelined"
    assert plan(**whole | {"rows": 4095}, epilogue=False).exchange == "two_shot"


def test_with_multicast_an_owner_sends_its_results_once():
    switched = plan(multicast=True)
    assert (switched.exchange, switched.exact) == ("multicast_pipelined", True)
    assert switched.wire_bytes == 32 << 20 and plan().wire_bytes == 56 << 20


@pytest.mark.parametrize(
    ("change", "exchange", "reason"),
    [
        ({}, "pipelined", "projected"),
        ({"multiprocessors": 132}, "two_shot", "projected"),
        ({"world": 8, "rows": 65536, "epilogue": False}, "psum", "psum is fastest"),
        ({"multiprocessors": 16}, "psum", "from 24 multiprocessors on"),
        ({"multiprocessors": 16, "link": "shared_gpu"}, "pipelined", "projected"),
        ({"multiprocessors": 9, "link": "shared_gpu"}, "psum", "from 16 multiprocessors on"),
        ({"columns": 256, "rows": 65536}, "psum", "with plain rows"),
        ({"columns": 8196}, "psum", "in whole words"),
        ({"pipelines": False}, "psum", "with plain rows"),
        ({"world": 16, "multiprocessors": 132}, "psum", "larger workspace"),
    ],
    ids=str,
)
def test_auto_takes_a_long_message_only_where_a_kernel_fills_the_link(change, exchange, reason):
    chosen = plan("auto", **{"world": 4} | change)
    assert chosen.exchange == exchange and reason in chosen.reason


def test_a_table_overrules_that_for_the_calls_that_it_takes():
    for_it, against = (favouring([name], 8, "nvswitch") for name in ("pipelined", "two_shot"))
    assert plan(tuning=against).exchange == "two_shot"
    assert plan(tuning=for_it, rows=1, multiprocessors=None).exchange == "pipelined"
    assert plan(tuning=for_it, columns=8196).exchange == "two_shot"


@pytest.mark.parametrize(
    ("options", "exchange"),
    [
        ({"quant": "block128"}, "pipelined"),
        ({"quant": "row"}, "pipelined"),
        ({"quant": "block37"}, "two_shot"),
        ({"quant": "block4"}, "two_shot"),
        ({"source": "sum"}, "two_shot"),
        ({"norm": False, "shape": (3, 1027)}, "two_shot"),
    ],
    ids=str,
)
def test_the_call_holds_the_exchange_and_its_budget(options, exchange):
    (call,) = custom_calls(lower_for_cuda(Case("pipelined", **options), None).as_text())
    assert call.attributes["exchange"] == exchange
    assert ("multiprocessors = 48 " in call.text) == (exchange == "pipelined")
