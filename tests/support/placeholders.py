"""Stands in for XLA's partitioner, for a program that is lowered and cannot be compiled here."""

import re

import numpy as np
from jax._src.interpreters import mlir
from jax._src.lib import xla_client
from jax.extend.mlir import ir

from jax_custom_ar._rules import _partitioner

_DTYPES = {"bf16": "bfloat16", "f32": "float32", "f8E4M3FN": "float8_e4m3fn", "f8E8M0FNU": "uint8"}


def _shapes(text):
    found = (kind.split("x") for kind in re.findall(r"tensor<(\w+)>", text))
    return [xla_client.Shape.array_shape(np.dtype(_DTYPES[t]), [*map(int, s)]) for *s, t in found]


def with_placeholders_filled(lowered):
    """The program's text, with each placeholder's line replaced as if nothing were split."""

    def fill(line):
        key = re.search(rf'@{_partitioner.TARGET}\(.*backend_config = "(\w+)"', line)
        if not key:
            return line
        operands, results = map(_shapes, line.rpartition(" : ")[2].split("->"))
        whole = xla_client.HloSharding.replicate()
        shape = xla_client.Shape.tuple_shape(results)
        sharding = xla_client.HloSharding.tuple_sharding(shape, [whole] * len(results))
        shardings = [whole] * len(operands)
        module, *_ = _partitioner._partition(operands, shardings, shape, sharding, key[1].encode())
        with mlir.make_ir_context():
            return str(ir.Module.parse(module))

    return "\n".join(map(fill, lowered.as_text().splitlines()))
