"""Showing what a run would train on, without its weights."""

import re
from itertools import groupby
from typing import Any

import numpy as np
from mlx_lm.cli_ui import rprint

from .data.examples import Examples
from .objectives.base import Objective
from .options import Options

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show_data(objective: Objective, options: Options) -> None:
    """Print each split's sizes, the batches, and one row."""
    used = {split: examples for split, examples in objective.sets.items() if len(examples)}
    for split, examples in used.items():
        lengths = examples.given
        rprint(
            f"{split}: {len(lengths):,} rows, {lengths.sum():,} tokens, {examples.counts.sum():,} "
            f"targets. Lengths: shortest {lengths.min()}, median {np.median(lengths):.0f}, longest "
            f"{lengths.max()}. {examples.truncated:,} truncated at {options.max_seq_length}."
        )
    if options.train:
        updates = options.iters // options.grad_accumulation_steps
        epochs = updates / objective.updates_per_epoch
        rprint(f"The run: {options.iters:,} batches, {updates:,} updates, {epochs:,.2f} epochs.")
    if options.train and not options.mlx_lm_batches:
        batcher = objective.batcher
        rprint(f"Batches: {len(batcher.widths)} width(s), {batcher.padding:.0%} padding.")
    split, examples = next(iter(used.items()))
    rprint(f"The first {split} row up to its last target, with the targets in [[ and ]]:")
    rprint(_marked(examples, objective.tokenizer))


def _marked(examples: Examples, tokenizer: Any) -> str:
    tokens, masks = examples.padded(np.array([0]), 1, examples.lengths[0])
    texts = []
    for sequence, mask in zip(tokens[0].tolist(), masks[0].tolist(), strict=True):
        # Tokens that are decoded apart may lose the spaces before them.
        text, end, shown = "", 0, 0
        for is_target, run in groupby(mask[: len(mask) - mask[::-1].index(True)]):
            end += len(list(run))
            piece = tokenizer.decode(sequence[:end])[shown:]
            text, shown = text + (f"[[{piece}]]" if is_target else piece), shown + len(piece)
        texts.append(text)
    return _CONTROLS.sub(lambda match: repr(match[0])[1:-1], "\n\n".join(texts))
