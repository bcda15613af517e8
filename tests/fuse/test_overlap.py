"""`fuse` runs long exchanges beside matmuls. Small models do so because the setting forces it."""

import dataclasses
import re

import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jax_custom_ar as car
from jax_custom_ar._base import _native
from tests.fuse.decoder import Decoder, take_any_way
from tests.support import routes
from tests.support.unfused import assert_close, cuda_text

# Llama-3-8B's matmuls on four ranks, but for its gate.
LARGE = Decoder(shape=(1, 4), length=16384, hidden=4096, features=16384)
ON_EVERY_KERNEL = [
    Decoder(),
    Decoder(trains=True, transposed=True),
    Decoder("auto", scan=True, checkpoint=True, trains=True),
    Decoder("explicit", sequence=True),
]
EMULATED = [
    Decoder(batch=2, scan=True),
    Decoder(batch=4, trains=True, shape=(2, 2)),
    Decoder(sequence=True, trains=True),
    Decoder(length=6),
    Decoder("auto", shape=(1, 4)),
    Decoder("auto", shape=(2, 2), fsdp=True, trains=True),
    Decoder("auto", shape=(2, 2), sequence=True, fsdp=True, scan=True, trains=True),
    Decoder("explicit", shape=(2, 2), trains=True, transposed=True),
    Decoder("explicit", shape=(2, 2), batch=2, sequence=True, fsdp=True, scan=True),
]


def starts(text):
    return text.count(_native.START_TARGET)


def check(ranks, monkeypatch, model, outside=False):
    model = dataclasses.replace(model, devices=(*ranks(np.prod(model.shape)).mesh.devices,))
    take_any_way(monkeypatch)
    with car.connect(model.mesh, "tp", timeout=20) as connection, jax.set_mesh(model.mesh):
        args, programs = model.arguments(), []
        for setting in "01":
            monkeypatch.setenv("JAX_CUSTOM_AR_OVERLAP", setting)
            step = model.step(lambda f: car.fuse(f, strategy="two_shot"), outside)
            programs.append(jax.jit(step).lower(*args).compile())
        in_turn, hidden = programs
        with routes.ran_aside(connection, at_least=model.layers):
            found = [jax.block_until_ready(run(*args)) for run in (in_turn, hidden, hidden)]
    want, *got = (jax.tree.map(lambda a: np.asarray(a.addressable_data(0)), r) for r in found)
    assert starts(hidden.as_text()) > starts(in_turn.as_text()) == 0
    assert_close(got[0], want, 0.04)
    assert_close(got[1], got[0], 0)


@routes.SEPARATE_RANKS
@pytest.mark.needs(world=2, collectives=True)
@pytest.mark.parametrize("model", ON_EVERY_KERNEL, ids=str)
def test_hidden_exchanges_give_what_the_calls_in_turn_do(ranks, monkeypatch, model):
    check(ranks, monkeypatch, model)


@pytest.mark.needs(kernels="emulated", ranks="devices")
@pytest.mark.parametrize("model", EMULATED, ids=str)
def test_in_every_form_of_model(ranks, monkeypatch, model):
    check(ranks, monkeypatch, model, outside=model.axes == "explicit")


def planned(model, topology=None, strategy="auto"):
    """The program for GPUs, and its report."""
    fused = model.step(lambda f: car.fuse(f, strategy=strategy))
    topology = topology or car.Topology(model.shape[1], "nvswitch")
    with jax.set_mesh(model.mesh), car.declare_topology(topology):
        return cuda_text(fused, *model.types()), fused.report(*model.types())


def rows_started(text):
    return [int(rows) for rows in re.findall(r'\.start\(.*?call = "\w+\(\w+\[1,(\d+),', text)]


def test_prefill_is_cut_into_parts_that_need_no_copy():
    text, report = planned(LARGE)
    assert len(rows_started(text)) >= 7 and {*rows_started(text)} <= {4096, 8192}
    assert not re.search(r"stablehlo\.(slice|concatenate) .*<1x\d{4,}x4096xbf16>$", text, re.M)
    assert [own.operand for own in report.hidden] == ["bfloat16[1,16384,4096]"] * 4
    assert all("decoder.py" in line for own in report.hidden for line in (own.source, *own.behind))
    assert all(own.projected_saving_us > 0 for own in report.hidden)
    assert re.search(
        r"in [23] parts at .*decoder.py.*, projected to save .*\n +behind ", str(report)
    )


def test_beside_long_matmuls_an_exchange_keeps_its_epilogue_and_takes_fewer_multiprocessors():
    text, _ = planned(LARGE)
    pattern = r'\.start\(.*?call = "(\w+)\(\w+\[1,4096,.*?multiprocessors = (\d+)'
    budgets = {int(count) for name, count in re.findall(pattern, text) if name != "all_reduce"}
    assert min(budgets) < 16 < max(budgets)


def test_a_gradient_is_summed_beside_the_weights_gradient_in_one_part():
    # With a power of two, jaxlib 0.12.1 crashes in compiling this step for CPUs, even unfused.
    text, report = planned(dataclasses.replace(LARGE, trains=True, layers=1, features=14336))
    assert rows_started(text)[-2:] == [16384, 16384]
    assert [own.parts for own in report.hidden][-2:] == [1, 1]


@pytest.mark.parametrize("axes", ["auto", "explicit"])
def test_the_report_shows_what_is_hidden_on_other_axes(axes):
    _, report = planned(dataclasses.replace(LARGE, axes=axes, scan=True))
    assert [own.parts for own in report.hidden] == [3, 3]
    assert len(report.fused) == 2


@pytest.mark.parametrize(
    ("changes", "topology"),
    [
        ({"length": 256}, car.Topology(4, "nvswitch")),
        ({"length": 1024}, car.Topology(4, "nvswitch")),
        ({}, car.Topology(4, "shared_gpu")),
        ({}, car.Topology(4, "nvswitch", card="NVIDIA A100")),
    ],
)
def test_nothing_is_hidden_where_that_is_not_known_to_pay(changes, topology):
    text, report = planned(dataclasses.replace(LARGE, **changes), topology)
    assert not starts(text) and not report.hidden and "Hidden" not in str(report)


def test_the_setting_turns_it_off(monkeypatch):
    monkeypatch.setenv("JAX_CUSTOM_AR_OVERLAP", "0")
    assert not starts(planned(LARGE)[0])
    monkeypatch.setenv("JAX_CUSTOM_AR_OVERLAP", "sometimes")
    with pytest.raises(ValueError, match="JAX_CUSTOM_AR_OVERLAP is 'sometimes'"):
        planned(LARGE)


@pytest.mark.filterwarnings("ignore::jax_custom_ar.NothingFusedWarning")
@pytest.mark.parametrize("axes", ["manual", "auto"])
def test_a_sum_that_xla_would_take_in_turn_is_ours_once_it_is_hidden(axes, monkeypatch):
    model = dataclasses.replace(LARGE, axes=axes, shape=(1, 8), hidden=8192, features=32768)
    assert len(planned(model)[1].hidden) == 4
    monkeypatch.setenv("JAX_CUSTOM_AR_OVERLAP", "0")
    assert planned(model)[1].share_ours == 0


@pytest.mark.parametrize(
    ("weight", "hidden"),
    [
        (lambda w: w, True),
        (lambda w: w.astype("int8").astype(w.dtype) * w[0], False),
        (lambda w: w.astype("float32"), False),
    ],
    ids=["plain", "quantised", "float32"],
)
def test_only_matmuls_that_cublas_takes_as_they_are_run_beside(weight, hidden):
    def fn(x, h, w):
        return lax.psum(x, "tp"), lax.psum((h.astype(weight(w).dtype) @ weight(w))[:1], "tp")

    mapped = jax.shard_map(fn, mesh=LARGE.mesh, in_specs=P("tp"), out_specs=P())
    types = [jax.ShapeDtypeStruct((16384, 4096), "bfloat16")] * 3
    with car.declare_topology(car.Topology(4, "nvswitch")):
        assert bool(starts(cuda_text(car.fuse(mapped), *types))) == hidden
