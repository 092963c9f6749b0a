"""Rows, and calls that take them through the data package."""

import datetime
import functools
from itertools import groupby

import pytest
from templates import chat, tokenizer_with

pytest.importorskip("mlx_nn_utils.finetune")

from mlx_nn_utils.finetune.config import Config
from mlx_nn_utils.finetune.data import (
    Dataset,
    Encoder,
    LabelledDataset,
    find_sources,
    source_of_rows,
)
from mlx_nn_utils.finetune.errors import Error

DAY = datetime.date(2025, 3, 4)
SKY = chat(("user", "Sky?"), ("assistant", "Blue."))
ARGUMENTS = {"city": "Köln"}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "the sky"}}]

shared_tokenizer = functools.cache(tokenizer_with)


def call(arguments=ARGUMENTS):
    made = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [made]}


def read(rows, tokenizer="Qwen3", **options):
    """Read a row, some rows, or the path of a file, with a tokenizer or a template's name."""
    if tokenizer is None or isinstance(tokenizer, str):
        tokenizer = shared_tokenizer(tokenizer)
    if isinstance(rows, str) or hasattr(rows, "suffix"):
        config = Config(data=str(rows), **options)
        sources = find_sources(config, ["train"])["train"]
    else:
        config = Config(**options)
        sources = [source_of_rows("rows", [rows] if isinstance(rows, dict) else rows, config)]
    encoder, is_kto = Encoder(tokenizer, config, DAY), config.train_mode == "kto"
    encode = encoder.supervised if config.train_mode == "sft" else encoder.pair
    kind, encode = (LabelledDataset, encoder.labelled) if is_kto else (Dataset, encode)
    dataset = kind.read("train", sources, encode, encoder, config)
    dataset.decode = tokenizer.decode
    return dataset


def runs(dataset, row=0, side=0):
    """Give the text of a row in pieces, each with whether it is a target."""
    pairs = zip(*(each.tolist() for each in dataset.sequence(row, side)), strict=True)
    grouped = groupby(pairs, lambda pair: pair[1])
    return [(dataset.decode([token for token, _ in run]), mask) for mask, run in grouped]


def shown(dataset, row=0, side=0):
    return "".join(f"[[{text}]]" if mask else text for text, mask in runs(dataset, row, side))


def targets(row, tokenizer="Qwen3", train_on="replies", **options):
    return [text for text, mask in runs(read(row, tokenizer, train_on=train_on, **options)) if mask]


def refusal(*arguments, **options):
    with pytest.raises(Error) as caught:
        read(*arguments, **options)
    return str(caught.value)
