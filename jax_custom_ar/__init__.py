"""All-reduce, residual, RMSNorm and quantisation for JAX in one CUDA kernel."""

from jax_custom_ar._autodiff import straight_through
from jax_custom_ar._connection import Connection, connect, connect_vmap
from jax_custom_ar._errors import CollectiveError, FallbackWarning
from jax_custom_ar._export import EXPORT_CHECKS
from jax_custom_ar._fuse import fuse
from jax_custom_ar._ops import all_reduce, all_reduce_rms_norm, fan_out, rms_norm
from jax_custom_ar._plan import Plan
from jax_custom_ar._planning import declare_topology, explain
from jax_custom_ar._quant import FP8, MXFP8, NVFP4, DynamicFP8, NormOutput
from jax_custom_ar._row_parallel import row_parallel
from jax_custom_ar._rows import join_rows, split_rows
from jax_custom_ar._setup import version as _version
from jax_custom_ar._sources import ExpertGather, ExpertSum
from jax_custom_ar._topology import Topology
from jax_custom_ar._tuning import Tuning

__version__ = _version()

__all__ = [
    "EXPORT_CHECKS",
    "FP8",
    "MXFP8",
    "NVFP4",
    "CollectiveError",
    "Connection",
    "DynamicFP8",
    "ExpertGather",
    "ExpertSum",
    "FallbackWarning",
    "NormOutput",
    "Plan",
    "Topology",
    "Tuning",
    "all_reduce",
    "all_reduce_rms_norm",
    "connect",
    "connect_vmap",
    "declare_topology",
    "explain",
    "fan_out",
    "fuse",
    "join_rows",
    "rms_norm",
    "row_parallel",
    "split_rows",
    "straight_through",
]
