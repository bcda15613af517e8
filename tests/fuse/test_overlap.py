"""`fuse` runs long exchanges beside matmuls. Small models do so because the setting forces it."""

import dataclasses

import jax
import numpy as np
import pytest

import jax_custom_ar as car
from jax_custom_ar._base import _native
from tests.fuse.decoder import Decoder
from tests.support import routes
from tests.support.unfused import assert_close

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
