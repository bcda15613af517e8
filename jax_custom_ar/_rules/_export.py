"""What `jax.export` needs to know about our custom call and our pytrees."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any, get_args

from jax import export

from jax_custom_ar._base import _native
from jax_custom_ar._call._quant import NormOutput, Quant
from jax_custom_ar._call._source import ExpertGather, ExpertSum

# `jax.export` refuses custom calls that JAX does not itself keep stable. We keep ours stable.
EXPORT_CHECKS = tuple(
    map(export.DisabledSafetyCheck.custom_call, (_native.TARGET, _native.BARRIER_TARGET))
)


def _register(node: type[Any]) -> None:
    def rebuilt(aux_data: Any, children: Sequence[Any]) -> Any:
        """Fields are only ever added at the end, so those that an older export lacks default."""
        stored = {True: iter(aux_data), False: iter(children)}
        values = {
            field.name: next(stored[field.metadata.get("static", False)], field.default)
            for field in dataclasses.fields(node)
        }
        return node(**values)

    export.register_pytree_node_serialization(
        node,
        serialized_name=f"jax_custom_ar.{node.__name__}",
        serialize_auxdata=lambda static: json.dumps(static).encode(),
        deserialize_auxdata=lambda stored: tuple(json.loads(stored)),
        from_children=rebuilt,
    )


for _node in (NormOutput, *get_args(Quant), ExpertSum, ExpertGather):
    _register(_node)
