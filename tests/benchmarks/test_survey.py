"""`python -m benchmarks.survey`, on a stand-in for a checkout of jax-llm-examples."""

import re

import pytest

from benchmarks.survey import __main__ as survey
from benchmarks.survey.catalogue import MODELS
from benchmarks.survey.compare import Comparison, Training

# The first matmul's sum has a norm after it, and the second has none.
STAND_IN = """
from types import SimpleNamespace as Config

import jax
import jax.numpy as jnp


class Weights:
    def init(key, config):
        assert not config.quant_layer, "the stand-in has no int8 weights"
        matrix = jax.random.normal(key, (32, 32), out_sharding=jax.P("y"))
        return matrix, jnp.ones(32)


class KVCache:
    def abstract(config, rows):
        return jax.ShapeDtypeStruct((rows, 32), jnp.float32)

    def init(key, config, rows):
        return jax.random.normal(key, (rows, 32), out_sharding=jax.P(None, "y"))


def forward(tokens, segments, weights, config, cache):
    matrix, gamma = weights
    x = jnp.dot(cache, matrix, out_sharding=jax.P())
    x = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * gamma
    return x, jnp.dot(jnp.tanh(jax.reshard(x, jax.P(None, "y"))), matrix, out_sharding=jax.P())
"""


@pytest.fixture
def checkout(tmp_path):
    path = tmp_path / MODELS["llama3"].file
    path.parent.mkdir(parents=True)
    path.write_text(STAND_IN)
    return tmp_path


def test_the_table_has_a_row_for_each_model_and_one_failure_fails_the_command(checkout, capsys):
    status = survey.main(["llama3-int8", "llama3", f"--jax-llm-examples={checkout}", "--jobs=2"])
    notes, table = capsys.readouterr().out.rsplit("\n\n", 1)
    _, failed, row = (re.split(r"\s\s+", line) for line in table.splitlines())
    assert status == 1
    assert failed == ["llama3-int8", "failed"] and "the stand-in has no int8 weights" in notes
    name, before, after, sums, before_norm, difference, magnitude = row
    assert (name, before, sums, before_norm) == ("llama3", "2 all-reduce", "1 of 2", "0")
    assert "ours" in after and float(difference) < 1e-4 < 1 < float(magnitude)
    assert re.search(r"^  missed llama3/llama3_jax/model.py:\d+.*: \w", notes, re.MULTILINE)


@pytest.mark.parametrize(
    ("difference", "magnitude", "status"),
    [(0.01, 2.0, 0), (0.5, 2.0, 1), (float("nan"), 2.0, 1), (0.0, 0.0, 1)],
)
def test_only_logits_that_agree_pass(checkout, monkeypatch, capsys, difference, magnitude, status):
    found = Comparison({"all-reduce": 1}, {"ours": 2}, ["a sum"], [], difference, magnitude)
    monkeypatch.setattr(survey, "_run", lambda *_: found)
    assert survey.main(["llama3", f"--jax-llm-examples={checkout}"]) == status
    output = capsys.readouterr().out
    assert ("FAILED" in output) == bool(status)
    assert "fuse adds collectives: 1 before, 2 after" in output


@pytest.mark.parametrize(
    ("loss", "gradient", "status"), [(0, 0.01, 0), (0.01, 0, 1), (0, 0.1, 1), (0, float("nan"), 1)]
)
def test_only_training_that_agrees_passes(checkout, monkeypatch, capsys, loss, gradient, status):
    training = Training(loss_error=loss, gradient_error=gradient, worst_gradient="gamma")
    training |= dict(activation_bytes=8, bytes_ours=6, other_bytes=4, memory=1.0, compiling=1.1)
    found = Comparison({}, {}, [], [], 0.0, 2.0, training=training)
    monkeypatch.setattr(survey, "_run", lambda *_: found)
    assert survey.main(["llama3", f"--jax-llm-examples={checkout}"]) == status
    assert "75.0%" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "no checkout is named"),
        ("llama9", "there is no model 'llama9'"),
        ("flax-gemma --jax-llm-examples={}", "flax-gemma needs --flax"),
        ("--flax={}/absent", "which is no folder; pass a checkout of google/flax"),
        ("--flax={}", "which has no examples/gemma/transformer.py"),
    ],
)
def test_a_missing_or_wrong_checkout_is_refused(checkout, capsys, options, message):
    with pytest.raises(SystemExit):
        survey.main([option.format(checkout) for option in options.split()])
    assert message in capsys.readouterr().err
