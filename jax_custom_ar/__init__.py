"""All-reduce, residual, RMSNorm and quantisation for JAX in one CUDA kernel."""

from jax_custom_ar._api._all_gather import all_gather, join_rows, rms_norm_all_gather
from jax_custom_ar._api._all_reduce import all_reduce
from jax_custom_ar._api._all_reduce_rms_norm import all_reduce_rms_norm
from jax_custom_ar._api._explain import explain
from jax_custom_ar._api._fan_out import fan_out
from jax_custom_ar._api._layer_norm import all_reduce_layer_norm, layer_norm
from jax_custom_ar._api._matmul import matmul_all_reduce_rms_norm, matmul_rms_norm
from jax_custom_ar._api._reduce_scatter import reduce_scatter, reduce_scatter_rms_norm
from jax_custom_ar._api._rms_norm import rms_norm
from jax_custom_ar._api._row_parallel import row_parallel
from jax_custom_ar._api._sharded_rms_norm import sharded_rms_norm
from jax_custom_ar._api._start_and_finish import (
    Pending,
    all_reduce_finish,
    all_reduce_rms_norm_finish,
    all_reduce_start,
    finish,
    start,
)
from jax_custom_ar._api._straight_through import straight_through
from jax_custom_ar._base._errors import CollectiveError, FallbackWarning, NothingFusedWarning
from jax_custom_ar._call._quant import FP8, MXFP4, MXFP8, NVFP4, DynamicFP8, DynamicInt8, NormOutput
from jax_custom_ar._call._rows import split_rows
from jax_custom_ar._call._source import ExpertGather, ExpertSum
from jax_custom_ar._fuse import fuse
from jax_custom_ar._peers._connection import Connection, connect, connect_vmap
from jax_custom_ar._peers._places import declare_topology
from jax_custom_ar._peers._setup import version as _version
from jax_custom_ar._planner._route import Plan
from jax_custom_ar._planner._topology import Topology
from jax_custom_ar._planner._tuning import Tuning
from jax_custom_ar._rules._export import EXPORT_CHECKS

__version__ = _version()

__all__ = [
    "EXPORT_CHECKS",
    "FP8",
    "MXFP4",
    "MXFP8",
    "NVFP4",
    "CollectiveError",
    "Connection",
    "DynamicFP8",
    "DynamicInt8",
    "ExpertGather",
    "ExpertSum",
    "FallbackWarning",
    "NormOutput",
    "NothingFusedWarning",
    "Pending",
    "Plan",
    "Topology",
    "Tuning",
    "all_gather",
    "all_reduce",
    "all_reduce_finish",
    "all_reduce_layer_norm",
    "all_reduce_rms_norm",
    "all_reduce_rms_norm_finish",
    "all_reduce_start",
    "connect",
    "connect_vmap",
    "declare_topology",
    "explain",
    "fan_out",
    "finish",
    "fuse",
    "join_rows",
    "layer_norm",
    "matmul_all_reduce_rms_norm",
    "matmul_rms_norm",
    "reduce_scatter",
    "reduce_scatter_rms_norm",
    "rms_norm",
    "rms_norm_all_gather",
    "row_parallel",
    "sharded_rms_norm",
    "split_rows",
    "start",
    "straight_through",
]
