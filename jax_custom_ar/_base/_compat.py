"""Everything that the library takes from JAX's private modules."""

from typing import Any

from jax._src import core as _core
from jax._src import dispatch as _dispatch
from jax._src import distributed as _distributed
from jax._src.config import _check_vma as check_vma
from jax._src.interpreters.batching import fancy_primitive_batchers
from jax._src.sharding_impls import SPMDAxisContext, UnspecifiedValue

__all__ = [
    "NamedAxisEffect",
    "SPMDAxisContext",
    "check_vma",
    "compile_when_eager",
    "fancy_primitive_batchers",
    "is_unspecified",
    "key_value_store",
    "scan_counts",
]

NamedAxisEffect = _core.NamedAxisEffect
compile_when_eager = _dispatch.simple_impl


def key_value_store() -> Any:
    """The client of `jax.distributed`'s store, or None in a job of one process."""
    return _distributed.global_state.client


def is_unspecified(sharding: Any) -> bool:
    """Whether an entry of a `jit` equation's shardings leaves the choice to JAX."""
    return isinstance(sharding, UnspecifiedValue)


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many constants and how many carries a `scan` equation has."""
    if "num_carry" in params:  # JAX 0.10
        return params["num_consts"], params["num_carry"]
    constants, carries, _ = params["ft_in"].unpack()
    return len(constants), len(carries)
