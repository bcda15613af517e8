"""The example decoder against Hugging Face transformers' results for SmolLM2."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_custom_ar as car
from examples import checkpoint, cut_checkpoint, generate, llama
from examples.llama import Fused, Unfused
from examples.ranks import Ranks

ROOT = Path(__file__).parents[2]
REFERENCE_FILE = ROOT / "tests/data/smollm2_reference.json"
REFERENCE = json.loads(REFERENCE_FILE.read_text())
TOLERANCE = 1e-3
WORLD = 3
TINY = llama.Config(vocab=32, hidden=32, intermediate=48, layers=2, heads=6, kv_heads=3, head_dim=8)
FUSED_STEPS = ("psum", "residual", "norm")
on_either_axes = pytest.mark.parametrize("explicit", [False, True], ids=["automatic", "explicit"])

CUT_FOLDER = os.environ.get("JAX_CUSTOM_AR_TEST_CHECKPOINT", "")
HAVE_CUT = bool(CUT_FOLDER) and (Path(CUT_FOLDER) / "model.safetensors").is_file()


def needs_cut(test):
    return test if HAVE_CUT else pytest.mark.download(test)


def make_ranks(way):
    return Ranks(WORLD) if way == "vmap" else Ranks.on_mesh(WORLD, "cpu")


@pytest.fixture(scope="module")
def whole_folder():
    return checkpoint.locate(REFERENCE["model"])


@pytest.fixture(scope="module")
def cut_folder(tmp_path_factory):
    folder = Path(CUT_FOLDER) if HAVE_CUT else tmp_path_factory.mktemp("cut")
    if not HAVE_CUT:
        layers = str(REFERENCE["cut_layers"])
        cut_checkpoint.main([str(folder), "--layers", layers, "--tokens", str(REFERENCE_FILE)])
    kept = checkpoint.read_settings(folder).get("kept_tokens")
    assert kept == REFERENCE["kept_tokens"], f"{folder} was not cut with {REFERENCE_FILE}"
    return folder


def run_cut(folder, dtype, reduction, ranks):
    """Logits at every position, from a prefill of the prompt and then cached one-token steps."""
    config, params = checkpoint.load(folder, dtype)
    params = ranks.place(params, llama.param_specs(config))
    tokens = np.array([[REFERENCE["kept_tokens"].index(t) for t in REFERENCE["cut_input"]]])
    pieces = np.split(tokens, range(len(REFERENCE["prompt_tokens"]), tokens.size), axis=1)
    step = jax.jit(llama.parallel_forward(config, reduction, ranks))
    cache = llama.empty_cache(config, ranks, 1, tokens.size, dtype)

    in_kernels = jax.default_backend() == "gpu" and ranks.mesh is None and reduction != Unfused()
    connection = car.connect_vmap(WORLD) if in_kernels else None
    rows = []
    for piece in pieces:
        before = connection.epochs() if in_kernels else None
        logits, cache = step(params, piece, cache, len(rows))
        rows.extend(np.asarray(logits)[0])
        if in_kernels:
            launches = {rank: now - before[rank] for rank, now in connection.epochs().items()}
            assert launches == dict.fromkeys(range(WORLD), 2 * config.layers)
    return np.stack(rows)


@pytest.mark.download
def test_whole_model_matches_transformers(whole_folder):
    config, params = checkpoint.load(whole_folder, jnp.float32)
    prompt = REFERENCE["prompt_tokens"]
    steps = generate.generate(config, Fused(), make_ranks("cpu_mesh"), params, prompt, 32)
    tokens, logits = zip(*steps, strict=True)
    assert list(tokens) == REFERENCE["greedy_tokens"]
    logits = np.stack(logits)
    spread = logits[:, REFERENCE["spread_tokens"]]
    np.testing.assert_allclose(spread, REFERENCE["spread_logits"], rtol=0, atol=TOLERANCE)
    np.testing.assert_allclose(logits.max(1), REFERENCE["greedy_logits"], rtol=0, atol=TOLERANCE)


@pytest.mark.download
@pytest.mark.parametrize("options", ["--unfused", "--plain"])
def test_command_prints_transformers_text(options):
    # A fresh process, so the command has to set up its own CPU mesh.
    env = {k: v for k, v in os.environ.items() if k not in ("JAX_NUM_CPU_DEVICES", "PJRT_NPROC")}
    command = [sys.executable, "-m", "examples.generate", REFERENCE["prompt"], *options.split()]
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout == REFERENCE["text"] + "\n"
    assert ("with fuse" in result.stderr) == ("--unfused" not in options)


def assert_two_sums_a_layer_are_fused(config, ranks, params):
    params = ranks.place(params, llama.param_specs(config))
    cache = llama.empty_cache(config, ranks, 1, 8, params.embedding.dtype)
    report = generate.plain_step(config, fuse=True).report(params, np.array([[1]]), cache, 0)
    assert [site.steps for site in report.fused] == [FUSED_STEPS] * 2 * config.layers
    assert not report.missed and not report.note


@pytest.mark.download
@on_either_axes
def test_fuse_takes_every_sum_of_the_whole_plain_model(whole_folder, explicit):
    config, params = checkpoint.load(whole_folder, jnp.float32)
    assert_two_sums_a_layer_are_fused(config, Ranks.on_mesh(WORLD, "cpu", explicit), params)


@on_either_axes
def test_plain_form_gives_the_logits_of_the_shard_map_form(explicit):
    params = jax.device_get(llama.random_params(TINY, jax.random.key(2), jnp.float32))
    ranks, prompt = Ranks.on_mesh(WORLD, "cpu", explicit), [3, 1, 4]
    expected = [row for _, row in generate.generate(TINY, Unfused(), Ranks(1), params, prompt, 3)]
    for fuse in (False, True):
        steps = generate.decode(generate.plain_step(TINY, fuse), TINY, ranks, params, prompt, 3)
        np.testing.assert_allclose([row for _, row in steps], expected, rtol=0, atol=1e-4)
    assert_two_sums_a_layer_are_fused(TINY, ranks, params)


@needs_cut
@pytest.mark.parametrize(
    ("way", "reduction"),
    [
        ("vmap", Fused()),
        ("vmap", Fused("two_shot")),
        ("vmap", Fused(shard_residual=True)),
        ("vmap", Unfused()),
        ("cpu_mesh", Fused(shard_residual=True)),
    ],
    ids=["vmap", "vmap-two_shot", "vmap-sharded", "vmap-unfused", "mesh-sharded"],
)
def test_four_layers_match_transformers(cut_folder, way, reduction):
    logits = run_cut(cut_folder, jnp.float32, reduction, make_ranks(way))
    np.testing.assert_allclose(logits, REFERENCE["cut_logits"], rtol=0, atol=TOLERANCE)


@needs_cut
def test_four_layers_in_bfloat16_agree_with_unfused(cut_folder):
    fused = run_cut(cut_folder, jnp.bfloat16, Fused(), Ranks(WORLD))
    unfused = run_cut(cut_folder, jnp.bfloat16, Unfused(), Ranks(WORLD))
    exact = np.array(REFERENCE["cut_logits"])
    noise = np.linalg.norm(unfused - exact)
    # Some 15 roundings a layer, each of at most 2^-8, lie on a logit's path and add in quadrature.
    assert noise < 60**0.5 * 2**-8 * np.linalg.norm(exact)
    # Two results that are each within `noise` of float32 are within twice that of each other.
    assert np.linalg.norm(fused - unfused) < 2 * noise


def test_cacheless_pass_and_gradient_match_one_rank():
    params = jax.device_get(llama.random_params(TINY, jax.random.key(0), jnp.float32))
    tokens = np.arange(10).reshape(2, 5)

    def loss_and_gradient(ranks):
        def loss(params):
            logits, _ = llama.parallel_forward(TINY, Unfused(), ranks)(params, tokens, None, 0)
            return jax.nn.logsumexp(logits, axis=-1).mean()

        return jax.tree.leaves(jax.jit(jax.value_and_grad(loss))(params))

    expected = loss_and_gradient(Ranks(1))
    assert all(np.abs(want).max() > 1e-3 for want in expected)
    for way in ("vmap", "cpu_mesh"):
        for got, want in zip(loss_and_gradient(make_ranks(way)), expected, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, err_msg=way)


def test_cache_gives_the_cacheless_logits_for_a_batch():
    ranks = Ranks(WORLD)
    params = llama.random_params(TINY, jax.random.key(1), jnp.float32)
    tokens = np.arange(12).reshape(2, 6)
    step = jax.jit(llama.parallel_forward(TINY, Fused(), ranks))
    first, cache = step(params, tokens[:, :3], llama.empty_cache(TINY, ranks, 2, 8, "float32"), 0)
    second, _ = step(params, tokens[:, 3:], cache, 3)
    whole, _ = step(params, tokens, None, 0)
    np.testing.assert_allclose(np.concatenate([first, second], 1), whole, rtol=0, atol=1e-4)


def test_ranks_must_divide_the_model():
    with pytest.raises(ValueError, match=r"ranks is 2, .* pass one of \[1, 3\]"):
        llama.parallel_forward(TINY, Fused(), Ranks(2))
    with pytest.raises(ValueError, match=r"ranks is 3, .* pass one of \[1\]"):
        dataclasses.replace(TINY, intermediate=64).check_ranks(3)


@pytest.mark.parametrize(
    ("settings", "layers", "message"),
    [
        ({}, 3, "layers is 3, but the model has 2"),
        ({"model_type": "gpt2"}, None, "model_type='gpt2'"),
        ({"rope_parameters": {"rope_type": "llama3"}}, None, "rope_type='llama3'"),
        ({}, None, "has the tensor lm_head.weight"),
    ],
)
def test_unusable_checkpoint_is_refused(tmp_path, settings, layers, message):
    (tmp_path / "config.json").write_text(json.dumps({"num_hidden_layers": 2, **settings}))
    with pytest.raises(ValueError, match=message):
        checkpoint.read_tensors(tmp_path, checkpoint.read_settings(tmp_path, layers))


@pytest.mark.parametrize("option", ["--shard-residual", "--strategy=two_shot"])
def test_unfused_refuses_options_of_the_fused_call(option, capsys):
    with pytest.raises(SystemExit):
        generate.main(["--unfused", option])
    assert "drop --unfused" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--plain", "--shard-residual"], "drop --plain"),
        (["--plain", "--strategy=two_shot"], "drop --plain"),
        (["--axes=explicit"], "add --plain"),
    ],
)
def test_each_form_refuses_the_options_of_the_other(options, message, capsys):
    with pytest.raises(SystemExit):
        generate.main(options)
    assert message in capsys.readouterr().err
