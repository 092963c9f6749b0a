"""Data, options and calls that the tests of the lora command share."""

import json
import re
from pathlib import Path

import mlx.core as mx
from scripts import ROOT

from mlx_nn_utils.commands.cli import main

WORDS = (ROOT / "LICENSE").read_text().split()
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "num_hidden_layers": 3, "head_dim": 16}


def row(kind, i):
    prompt, answer = (
        " ".join(WORDS[i : i + 2 + i % 5]),
        " ".join(WORDS[i + 6 : i + 9 + 3 * (i % 7)]),
    )
    turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
    return {
        "text": {"text": f"{prompt} {answer} été"},
        "chat": {"messages": turns},
        "completions": {"prompt": prompt, "completion": answer},
    }[kind]


def write_data(kind="text"):
    for split, numbers in {"train": range(6), "valid": range(6, 10), "test": range(10, 14)}.items():
        with open(f"{split}.jsonl", "w") as file:
            file.writelines(json.dumps(row(kind, i), ensure_ascii=False) + "\n" for i in numbers)


def write(split, rows):
    Path(f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def metrics(folder="adapters"):
    return list(map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()))


def losses_of_tests(capsys):
    return list(map(float, re.findall(r"Test loss ([\d.]+)", capsys.readouterr().out)))


def contents(folder="adapters"):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def ours(*flags, folder="adapters"):
    assert main(["lora", *flags, "--overwrite", "--adapter-path", folder]) == 0
    return adapters(folder)


def adapters(folder):
    weights = mx.load(f"{folder}/adapters.safetensors")
    mx.eval(weights)
    return weights


YAML = """optimizer: adamw
optimizer_config: {adamw: {weight_decay: 0.5, eps: 1e-5}}
lora_parameters: {rank: 2, scale: 4.0, dropout: 0.0, keys: [self_attn.q_proj, mlp.up_proj]}
lr_schedule: {name: cosine_decay, warmup: 2, arguments: [1e-2, 5]}
seed: 3
"""


def refusal(capsys, *flags):
    """Give the one line with which the command refuses."""
    capsys.readouterr()
    assert main(["lora", *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line
