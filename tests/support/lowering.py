"""Lowers a case for a GPU that is not at hand, and reads our custom calls from the text."""

import re

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_custom_ar as car
from tests.support import oracle, ways
from tests.support.ways import AXIS


def lower_for_cuda(case, mesh, platform="cuda", topology=None):
    """The case lowered with no device at hand: on `mesh`, or under vmap if that is None."""
    x, operands = case.inputs()
    own = {}
    if case.shard_residual and "residual" in operands:
        own["residual"] = oracle.split_rows(operands.pop("residual"), case.world)
    elif case.half and "residual" in operands:
        own["residual"] = case.shares(operands.pop("residual"))

    def describe(arrays, spec):
        sharding = mesh and NamedSharding(mesh, spec)
        return jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), arrays
        )

    mapped = ways.over_ranks(lambda x, own, rest: case.call(x, own | rest), mesh, case.world)
    traced = jax.jit(mapped).trace(describe((x, own), P(AXIS)), describe((operands,), P()))
    with car.declare_topology(topology or case.topology or car.Topology(case.world, "nvswitch")):
        return traced.lower(lowering_platforms=(platform,))


class CustomCall:
    """One of our custom calls, read from a line of StableHLO."""

    def __init__(self, text):
        self.text = text
        self.attributes = dict(re.findall(r'(\w+) = "([^"]*)"', text))
        self.operands = self.attributes["operands"].split()
        names = self.attributes["results"].split()
        types = re.findall(r"tensor<(\w+)>", text.rpartition("->")[2])
        self.results = dict(zip(names, types, strict=True))
        pairs = re.findall(r"output_tuple_indices = \[(\d*)\], operand_index = (\d+)", text)
        self.aliases = {self.operands[int(o)]: names[int(r or 0)] for r, o in pairs}


def custom_calls(text):
    return [CustomCall(line) for line in text.splitlines() if "call @jax_custom_ar(" in line]
