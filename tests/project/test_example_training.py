"""`python -m examples.train`, on a tiny checkpoint."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from examples import checkpoint, train


def write_checkpoint(folder):
    """One layer, whose matrices are all square."""
    rng = np.random.default_rng(0)
    names = [checkpoint.EMBEDDING, checkpoint.FINAL_NORM, *checkpoint._layer_names(0)]
    tensors = {n: np.ones(16) if "norm" in n else rng.normal(0, 0.25, (16, 16)) for n in names}
    save_file({n: x.astype(np.float32) for n, x in tensors.items()}, folder / "model.safetensors")
    settings = dict(vocab_size=16, hidden_size=16, intermediate_size=16, num_attention_heads=2)
    settings |= dict(num_hidden_layers=1, rms_norm_eps=1e-5, tie_word_embeddings=True)
    (folder / "config.json").write_text(json.dumps(settings))
    letters = {"type": "BPE", "vocab": {c: i for i, c in enumerate("abcd")}, "merges": []}
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": letters}))


def test_every_run_learns_the_text_along_the_same_curve(tmp_path, capsys):
    write_checkpoint(tmp_path)
    (tmp_path / "text").write_text("abcd" * 8)
    options = [f"--model={tmp_path}", f"--text={tmp_path / 'text'}", "--length=8", "--steps=4"]
    train.main([*options, "--ranks=2", "--learning-rate=0.01", "--by-hand"])
    _, *rows, _ = capsys.readouterr().out.splitlines()
    unfused, *others = np.loadtxt(rows).T[1:]
    assert unfused[-1] < 0.9 * unfused[0]
    np.testing.assert_allclose(others, [unfused] * 4, rtol=1e-5)

    with pytest.raises(SystemExit, match="nothing was fused"):
        train.main([*options, "--ranks=1"])
