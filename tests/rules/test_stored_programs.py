"""Programs that run later or elsewhere: compiled ahead of time, cached on disk, or exported."""

import dataclasses
import re

import jax
import numpy as np
import pytest

import jax_custom_ar as car
from jax_custom_ar._base import _native
from tests import scenarios
from tests.data import make_stored_exports as samples
from tests.scenarios.stored_programs import INPUTS, check, program
from tests.support import routes

VERSIONS = range(1, _native.ATTRIBUTE_VERSION + 1)


def require_serialisation():
    pytest.importorskip("flatbuffers", reason="jax.export needs flatbuffers to serialise")


def stored(ranks, version=_native.ATTRIBUTE_VERSION):
    require_serialisation()
    return jax.export.deserialize(bytearray(samples.path(ranks, version).read_bytes()))


@routes.ON_KERNELS
def test_a_program_is_compiled_from_shapes_alone(ranks):
    group = routes.connect(ranks)
    arguments = group.put(INPUTS)
    shapes = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding), arguments
    )
    compiled = group.jit(program).lower(*shapes).compile()
    with group.kernels_ran(2):
        check(group, compiled(*arguments))


@pytest.mark.needs(kernels=routes.KERNELS, ranks="vmap")
def test_a_new_process_runs_from_the_compilation_cache_and_from_an_export(way, tmp_path):
    require_serialisation()
    # One GPU has no mesh, but the emulator has.
    ranks = "devices" if way.kernels == "emulated" else "vmap"
    for action in ("store", "load"):
        scenarios.run(way, "stored_programs", action, tmp_path, ranks=ranks)


@routes.ON_KERNELS
@pytest.mark.parametrize("version", VERSIONS)
def test_a_stored_export_still_runs(ranks, version):
    group = routes.connect(ranks)
    exported = stored("vmap" if group.mesh is None else "mesh", version)
    if group.way.kernels == "emulated":
        exported = dataclasses.replace(exported, platforms=("cpu",))
    with group.kernels_ran(2):
        check(group, jax.jit(exported.call)(*group.put(INPUTS)))


@pytest.mark.needs(kernels=routes.KERNELS, ranks="vmap")
@pytest.mark.parametrize("version", VERSIONS[1:])
def test_a_stored_backward_pass_still_runs(way, version):
    exported = stored("backward", version)
    assert "weight_total" in exported.mlir_module()
    if way.kernels == "emulated":
        exported = dataclasses.replace(exported, platforms=("cpu",))
    for got, wanted in zip(jax.jit(exported.call)(*samples.BACKWARD_INPUTS), (0, 6), strict=True):
        routes.assert_all(got, wanted)


@pytest.mark.needs(kernels=routes.KERNELS, ranks="vmap")
@pytest.mark.parametrize(
    ("name", "version", "values"),
    [
        *(("layers", version, (4, 4, 8, 1, 127)) for version in VERSIONS[1:]),
        *(("rows", version, (260, 8, 3)) for version in VERSIONS[2:]),
    ],
)
def test_the_stored_other_calls_still_run(ranks, name, version, values):
    exported, group = stored(name, version), routes.connect(ranks)
    if group.way.kernels == "emulated":
        exported = dataclasses.replace(exported, platforms=("cpu",))
    with group.kernels_ran(min(len(values), 4)):
        results = jax.block_until_ready(jax.jit(exported.call)(samples.LAYER_INPUT))
    for got, wanted in zip(results, values, strict=True):
        routes.assert_all(got, wanted)


def test_a_stored_program_takes_pytrees_that_have_since_gained_fields():
    """The first release exported `lambda x, quant: rms_norm(x, quant=quant)`, for CPUs."""
    ones = np.ones((2, 3, 8), np.float32)
    out = stored("pytrees", 1).call(car.ExpertSum(ones, ones[..., 0]), car.DynamicFP8(4))
    routes.assert_all(out.residual, 2)
    assert out.scales.shape == (3, 2)


@pytest.mark.parametrize("kind", ["vmap", "mesh"])
def test_the_attributes_have_not_changed_without_a_new_version(kind):
    def attributes(exported):
        # A program's hash follows JAX's primitives, which change with its version.
        text = re.sub(r" #[0-9a-f]{8}", "", exported.mlir_module())
        return set(re.findall(r"@jax_custom_ar\(.*?config = (\{.*?\})", text))

    today = attributes(samples.exported(kind))
    assert len(today) == 2 and today == attributes(stored(kind))
