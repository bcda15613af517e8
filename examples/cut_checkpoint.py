"""Writes a small checkpoint: a model's first layers, its final norm and a few tokens' rows."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from safetensors.numpy import save_file

from examples import checkpoint


def cut(source: Path, target: Path, layers: int, kept_tokens: Sequence[int]) -> None:
    """Token i of the cut model is `kept_tokens[i]`, a list that its config.json records."""
    if target.resolve() == source.resolve():
        raise ValueError(f"target is {target}, the model's own folder; pass another")
    settings = checkpoint.read_settings(source, layers)
    vocab = settings["vocab_size"]
    if outside := [token for token in kept_tokens if not 0 <= token < vocab]:
        raise ValueError(f"kept_tokens has {outside[0]}; pass ids from 0 to {vocab - 1}")
    tensors = checkpoint.read_tensors(source, settings)
    for name in tensors.keys() & {checkpoint.EMBEDDING, checkpoint.HEAD}:
        tensors[name] = tensors[name][list(kept_tokens)]
    settings = {name: value for name, value in settings.items() if not name.endswith("_token_id")}
    settings |= {"vocab_size": len(kept_tokens), "kept_tokens": list(kept_tokens)}
    target.mkdir(parents=True, exist_ok=True)
    save_file(tensors, target / "model.safetensors")
    (target / "config.json").write_text(json.dumps(settings) + "\n")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m examples.cut_checkpoint", description=__doc__)
    parser.add_argument("target", type=Path, help="the folder to write")
    parser.add_argument("--model", default=checkpoint.DEFAULT_MODEL, help="hub name or folder")
    parser.add_argument("--layers", type=int, default=4, help="layers to keep (default: 4)")
    parser.add_argument(
        "--tokens", type=Path, required=True, help='a JSON file like {"kept_tokens": [1, 504]}'
    )
    args = parser.parse_args(argv)
    try:
        match json.loads(args.tokens.read_text()):
            case {"kept_tokens": [_, *_] as kept} if all(isinstance(i, int) for i in kept):
                cut(checkpoint.locate(args.model), args.target, args.layers, kept)
            case _:
                raise ValueError(f'--tokens is {args.tokens}, which has no "kept_tokens" ids')
    except (OSError, ValueError) as error:
        parser.error(str(error))
    size = (args.target / "model.safetensors").stat().st_size
    print(f"wrote {args.layers} layers to {args.target} ({size / 2**20:.1f} MiB)")


if __name__ == "__main__":
    main()
