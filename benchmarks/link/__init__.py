"""A simulated link. One real rank has the GPU, and runs the library's own kernels.

Its peers mirror it: what it sends to peer p arrives in its own workspace as p's data, no sooner
than the link allows. So an exchange gives the sum of W equal ranks, if the rows that ranks share
out are equal too. Skew between ranks and the switch are left out.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.sharding import Mesh

import jax_custom_ar as car
from benchmarks.link.headers import Link, with_link
from jax_custom_ar._base import _native
from jax_custom_ar._measure.ranks import AXIS, Ranks
from jax_custom_ar._peers import _driver, _setup
from jax_custom_ar._peers._peer_memory import Geometry, Workspace
from jax_custom_ar._peers._places import Target
from jax_custom_ar._planner._groups import Groups
from jax_custom_ar._planner._route import Place
from jax_custom_ar._planner._strategies import DEFAULT_WORKSPACE_BYTES

__all__ = ["Link", "MirroredRanks", "mirrored"]


class MirroredRanks(Ranks):
    """`world` ranks, of which the mesh holds only the first.

    XLA sees an axis of one device, so its own collectives cost nothing and move nothing.
    """

    def put(self, arrays: Any, common: bool = False) -> Any:
        return super().put(arrays if common else jax.tree.map(lambda a: a[:1], arrays), common)


@contextlib.contextmanager
def _workspace(
    mesh: Mesh, world: int, multiprocessors: int | None, timeout: float
) -> Iterator[Workspace]:
    device = mesh.devices[0]
    if reason := _setup.why_no_kernels(device):
        raise RuntimeError(reason)
    gpu = _driver.get().gpu(device)
    hopper = gpu.architecture >= 90
    geometry = Geometry(
        world=world,
        size=DEFAULT_WORKSPACE_BYTES,
        multiprocessors=min(gpu.multiprocessors, multiprocessors or gpu.multiprocessors),
        clusters=hopper,
        dependent_launch=hopper,
        blocks_each=8,
        stacked=False,
    )
    # The link keeps its own state in rank 1's workspace.
    workspace = Workspace("mirrored", geometry, dict.fromkeys(range(world), gpu), False)
    try:
        with contextlib.ExitStack() as cleanup:
            workspace.map_all(workspace.allocate(cleanup))
        workspace.reset(timeout)
        workspace.native.open(Groups.of_mesh(mesh, AXIS).key, [(gpu.ordinal, 0, 0)])
        yield workspace
    finally:
        workspace.release()


@contextlib.contextmanager
def mirrored(
    world: int, link: Link, multiprocessors: int | None, timeout: float
) -> Iterator[tuple[MirroredRanks, Callable[[], None]]]:
    """The ranks, and a function that raises if a kernel has failed.

    A process keeps the kernels that it has loaded and the programs that it has traced, so it can
    simulate only one group, and can run no real one.
    """
    compiler, real_size, real_place = _native.compiler, jax.lax.axis_size, Target.place
    _native.use_compiler(type(compiler)(with_link(compiler.headers, link)))
    mesh = Mesh(np.array(jax.devices()[:1]), (AXIS,))
    node = car.Topology(world, "nvswitch", card=mesh.devices[0].device_kind)

    def axis_size(name: Hashable) -> int:
        size = real_size(name)
        return world if name == AXIS else size

    def place(*arguments: Any) -> Place:
        return dataclasses.replace(real_place(*arguments), multiprocessors=multiprocessors)

    with (
        _workspace(mesh, world, multiprocessors, timeout) as workspace,
        mock.patch.object(jax.lax, "axis_size", axis_size),
        mock.patch.object(Target, "place", place),
        car.declare_topology(node),
    ):

        def check() -> None:
            if failure := workspace.each_rank(workspace.native.failure)[0]:
                raise car.CollectiveError(failure)

        yield MirroredRanks(world, mesh), check
