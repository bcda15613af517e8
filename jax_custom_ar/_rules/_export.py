"""What `jax.export` needs to know about our custom call and our pytrees."""

import json
from typing import Any

from jax import export

from jax_custom_ar._base import _native
from jax_custom_ar._call._quant import FP8, MXFP8, NVFP4, DynamicFP8, NormOutput
from jax_custom_ar._call._source import ExpertGather, ExpertSum

# `jax.export` refuses custom calls that JAX does not itself keep stable. Ours carries a version.
EXPORT_CHECKS = (export.DisabledSafetyCheck.custom_call(_native.TARGET),)


def _register(node: type[Any]) -> None:
    export.register_pytree_node_serialization(
        node,
        serialized_name=f"jax_custom_ar.{node.__name__}",
        serialize_auxdata=lambda static: json.dumps(static).encode(),
        deserialize_auxdata=lambda stored: tuple(json.loads(stored)),
    )


for _node in (NormOutput, FP8, DynamicFP8, MXFP8, NVFP4, ExpertSum, ExpertGather):
    _register(_node)
