"""What the traced program knows and the compiled one does not: its meshes, and its calls."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any, Self

import jax
from jax.extend import core
from jax.sharding import AbstractMesh

from jax_custom_ar._base import _compat
from jax_custom_ar._base._axes import Axes
from jax_custom_ar._call._call import Call
from jax_custom_ar._call._matmul_call import MatmulCall
from jax_custom_ar._fuse._findings import SCOPE_PATTERN
from jax_custom_ar._fuse.report import _sources
from jax_custom_ar._peers import _driver
from jax_custom_ar._planner._strategies import Request


def is_backward(name: str) -> bool:
    """Whether a path of scopes leads into a backward pass."""
    return "transpose(" in name


@dataclasses.dataclass(frozen=True)
class TracedCall:
    """A call of ours over mesh axes, whether `fuse` or the user made it.

    Attributes:
      size: the elements that a rank gives to it.
      dtype: theirs.
      dimension: the one that a reduce-scatter divides, or an all-gather joins.
    """

    request: Request
    axes: Axes
    size: int
    dtype: str
    dimension: int = 0
    scopes: tuple[str, ...] = ()
    line: str = ""
    backward: bool = False


def _equations(jaxpr: Any, around: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """Each equation at any depth, followed by those that enclose it."""
    for eqn in jaxpr.eqns:
        yield eqn, *around
        for body in core.jaxprs_in_params(eqn.params):
            yield from _equations(body, (eqn, *around))


def _call(call: Call, path: tuple[Any, ...]) -> TracedCall:
    types = dict(zip(call.operands, (var.aval for var in path[0].invars), strict=True))
    if isinstance(call, MatmulCall):
        types, call = call.inner_types(types), call.inner
    name = "/".join(str(eqn.source_info.name_stack) for eqn in path)
    frames = [frame for eqn in path for frame in _sources.frames_of(eqn.source_info)]
    request = dataclasses.replace(call.request(types), symbolic=False)
    shape = call.source.shape(types) if "x" in types else (request.rows, request.columns)
    return TracedCall(
        request=request,
        axes=call.axes,
        size=math.prod(shape),
        dtype=str(types.get("x", next(iter(types.values()))).dtype),
        dimension=call.ranks.dimension,
        scopes=tuple(SCOPE_PATTERN.findall(name)),
        line=_sources.line(frames),
        backward=is_backward(name),
    )


def _device(arguments: Iterable[Any]) -> jax.Device:
    """One of those that the program is compiled for."""
    shardings = [getattr(argument, "sharding", None) for argument in arguments]
    meshes = [getattr(sharding, "mesh", None) for sharding in shardings]
    known = (m for m in (*meshes, _compat.concrete_mesh()) if isinstance(m, jax.sharding.Mesh))
    own = (device for mesh in known if not mesh.empty for device in mesh.local_devices)
    return next(own, jax.local_devices()[0])


@dataclasses.dataclass(frozen=True)
class Outline:
    """One traced program.

    Attributes:
      strategy: the one that `fuse` was given.
      on_cpus: whether XLA compiles it for CPUs.
      has_kernels: whether calls become kernels of ours there. If not, XLA's collectives stand in.
    """

    meshes: tuple[AbstractMesh, ...]
    calls: tuple[TracedCall, ...]
    strategy: str
    on_cpus: bool
    has_kernels: bool

    @classmethod
    def of(cls, jaxpr: Any, arguments: Iterable[Any], strategy: str) -> Self:
        meshes: list[Any] = [jax.sharding.get_abstract_mesh()]
        calls = []
        values = [*jaxpr.jaxpr.invars, *jaxpr.jaxpr.constvars]
        for path in _equations(jaxpr.jaxpr):
            params = path[0].params
            values += path[0].outvars
            meshes += [params.get("mesh"), getattr(params.get("sharding"), "mesh", None)]
            meshes += [getattr(own, "mesh", None) for own in params.get("in_shardings", ())]
            if isinstance(call := params.get("call"), Call) and call.axes:
                calls.append(_call(call, path))
        meshes += [v.aval.sharding.mesh for v in values if isinstance(v.aval, jax.core.ShapedArray)]
        shapes = dict.fromkeys(m.shape_tuple for m in meshes if getattr(m, "shape_tuple", ()))
        distinct = (AbstractMesh(*[*zip(*shape, strict=True)][::-1]) for shape in shapes)
        device = _device(a for a in arguments if not isinstance(a, jax.core.Tracer))
        on_cpus, has_kernels = device.platform == "cpu", _driver.is_cuda(device)
        return cls(tuple(distinct), tuple(calls), strategy, on_cpus, has_kernels)
