"""Records Hugging Face transformers' float32 results for SmolLM2 in smollm2_reference.json.

Run it in an environment with torch and transformers; it shares no code with examples/.
"""

import json
from pathlib import Path

import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Gravity is the force that"
NEW_TOKENS = 32
CUT_LAYERS = 4
CUT_DECODE_STEPS = 4


def load(**overrides: int) -> torch.nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, attn_implementation="eager", **overrides
    ).eval()


def rounded(logits: torch.Tensor) -> list:
    return logits.double().round(decimals=5).tolist()


@torch.no_grad()
def record() -> dict:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer(PROMPT).input_ids
    model = load()
    greedy, steps = [], []
    for _ in range(NEW_TOKENS):
        steps.append(model(torch.tensor([prompt + greedy])).logits[0, -1])
        greedy.append(int(steps[-1].argmax()))
    logits = torch.stack(steps)
    best = logits.topk(2).values

    # The cut model is fed the whole model's continuation, so its input is real text throughout.
    cut_input = prompt + greedy[:CUT_DECODE_STEPS]
    spread = list(range(1000, model.config.vocab_size, 6000))
    kept = sorted({*cut_input, *spread})
    cut_logits = load(num_hidden_layers=CUT_LAYERS)(torch.tensor([cut_input])).logits[0]
    return {
        "model": MODEL,
        "made_with": f"transformers {transformers.__version__}, torch {torch.__version__}",
        "prompt": PROMPT,
        "prompt_tokens": prompt,
        "greedy_tokens": greedy,
        "text": tokenizer.decode(prompt + greedy),
        "smallest_greedy_margin": rounded((best[:, 0] - best[:, 1]).min()),
        "greedy_logits": rounded(best[:, 0]),
        "spread_tokens": spread,
        "spread_logits": rounded(logits[:, spread]),  # [new token, spread token]
        "cut_layers": CUT_LAYERS,
        "cut_input": cut_input,
        "kept_tokens": kept,
        "cut_logits": rounded(cut_logits[:, kept]),  # [input position, kept token]
    }


if __name__ == "__main__":
    lines = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in record().items()]
    text = ",\n".join(lines).replace("], [", "],\n  [")
    Path(__file__).with_name("smollm2_reference.json").write_text(f"{{\n{text}\n}}\n")
