"""An export from start to end."""

import shlex
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...planning.plan import in_mib
from ...trees import nbytes
from ..errors import Error
from ..events import note
from ..fit import budget_of
from ..model import pretrained
from ..model.adapters import read_trained
from . import folder, gguf, peft
from .checking import Check, Score
from .layers import split_into_blocks
from .merging import merge
from .planning import Container, MergePlan, make_plan
from .rows import MergeRows, batched, choose_rows
from .target import Target

if TYPE_CHECKING:
    from ..run import Run

FORMATS = ("mlx", "gguf", "peft")

_LEAST_KEPT = 0.95
_MORE_BITS = (6, 8, 16, 32)
"""What the trained layers get in turn while a merge keeps too little."""


@dataclass(frozen=True)
class Exported:
    """What an export has written. An adapter for PEFT is not merged, so it has no figures.

    Attributes:
        path: The folder or file.
        usage: The lines that run it, by the name of the program.
        bits: Those of most of its layers.
        kept: The share of the training that the merge has kept, from 0 to 1.
        tuned_loss: The loss of the model as it was trained, on the rows of the check.
        loss: That of the exported model.
        checked_on: The split of those rows; None if stand-ins took their place.
    """

    path: Path
    usage: dict[str, str]
    bits: int | None = None
    kept: float | None = None
    tuned_loss: float | None = None
    loss: float | None = None
    checked_on: str | None = None


def export(
    run: "Run", to: str | PathLike[str], format: str, bits: int | None, overwrite: bool
) -> Exported:
    """Write the run at ``to``. All that can be refused is refused before the long work."""
    container = _container(format, bits)
    if run.weights_file is None:
        raise Error("This run has no trained weights, so there is nothing to export.")
    config, saved = run.config, read_trained(run.weights_file).keys()
    base_folder = pretrained.folder_of(config.model)
    target = Target(to, format == "gguf", overwrite, base_folder, run.folder)
    if container is None:
        with target.draft() as draft:
            peft.write_adapter(draft, run, base_folder)
            target.publish(draft)
        return Exported(target.path, peft.usage(target.path, config, base_folder))

    load_base = partial(pretrained.load_lazily, config.model, config.trust_remote_code)
    tokenizer = pretrained.load_tokenizer(config.model, config.trust_remote_code)
    header = gguf.describe(load_base(), tokenizer, target.path.stem) if format == "gguf" else None
    plans = _plans(partial(make_plan, load_base(), saved, container, bits), bits)
    rows = choose_rows(run, load_base(), tokenizer)
    _require_room(run.load_lazily(), rows, budget_of(config))
    _note_missing(rows)
    with target.draft() as draft:
        check = Check(rows, run.load_lazily, load_base, budget_of(config))
        if run.has_other_base and not (rows.source and check.tuned_loss < check.base_loss):
            raise Error(
                f"{config.model} has other weights than the run was trained on, and the run's rows "
                "do not show that its training holds there. Pass the --model that it was trained "
                "on, or --data if its rows are gone."
            )
        plan, score = _merge_until_kept(run, plans, rows, check, draft, base_folder)
        settings = folder.config_for(base_folder, plan)
        if header:
            merged = folder.load_draft(draft, settings, config.trust_remote_code)
            target.publish(gguf.write_file(draft / "unfinished", header, merged))
        else:
            folder.copy_tokenizer(base_folder, draft)
            folder.write_config(draft, settings)
            target.publish(draft)
    generate = ["mlx_lm.generate", "--model", str(target.path), "--prompt", "Hello"]
    usage = gguf.usage(target.path) if header else {"mlx-lm": shlex.join(generate)}
    figures = plan.usual.bits, score.kept, check.tuned_loss, score.loss
    return Exported(target.path, usage, *figures, rows.source)


def _container(format: str, bits: int | None) -> Container | None:
    if format not in FORMATS:
        raise Error(f"--format must be one of {', '.join(FORMATS)}, but is {format!r}.")
    container = {"mlx": folder.CONTAINER, "gguf": gguf.CONTAINER}.get(format)
    if bits is not None and container is None:
        raise Error("--format peft writes the adapter as it is. Leave out --bits.")
    if bits is not None and container and not (isinstance(bits, int) and bits in container.bits):
        choices = ", ".join(map(str, container.bits))
        raise Error(f"--bits must be one of {choices} for --format {format}, but is {bits!r}.")
    return container


def _require_room(model: Any, rows: MergeRows, budget: int) -> None:
    """Count the embedding and the head, a block before and after its merge, and the activations."""
    parts = split_into_blocks(model)
    *blocks, outside = (nbytes(block.arrays) for block in parts)
    shapes = [layer.matrix.shape[-2:] for layer in parts[0].layers.values()]
    hidden, widest = min(map(max, shapes), default=0), max(map(max, shapes), default=0)
    sizes = [
        [tokens.size for tokens, _ in batched(each)] for each in (rows.calibration, rows.check)
    ]
    activations = 4 * max(sum(each) * hidden + 2 * max(each, default=0) * widest for each in sizes)
    if (needed := outside + 2 * max(blocks, default=0) + activations) > budget:
        raise Error(
            f"A merge of this model holds at least {in_mib(needed)}, but the budget is "
            f"{in_mib(budget)}. Raise --memory-budget."
        )


def _plans(plan_with: "partial[MergePlan]", bits: int | None) -> list[MergePlan]:
    """List what to try in turn."""
    plans = [plan_with()]
    for least in () if bits else _MORE_BITS:
        plans += [plan] if (plan := plan_with(least)) != plans[-1] else []
    return plans


def _note_missing(rows: MergeRows) -> None:
    if not rows.source:
        note(
            "The run's rows are not here, so the merge rounds stochastically, and is checked on a "
            "few built-in chats. With --data it disturbs less, and is checked on your task."
        )
    elif not rows.calibration:
        note("There are no training rows to calibrate on, so the merge rounds stochastically.")


def _merge_until_kept(
    run: "Run",
    plans: list[MergePlan],
    rows: MergeRows,
    check: Check,
    draft: Path,
    base_folder: Path,
) -> tuple[MergePlan, Score]:
    batches = [tokens for tokens, _ in batched(rows.calibration)]
    for plan, following in zip(plans, [*plans[1:], None], strict=True):
        blocks = merge(run.load_lazily(), plan, batches, draft)
        folder.write_weights(draft, blocks, budget_of(run.config))
        settings = folder.config_for(base_folder, plan)
        score = check.score(folder.load_draft(draft, settings, run.config.trust_remote_code))
        if score.kept >= _LEAST_KEPT:
            return plan, score
        if following:
            note(
                f"With {plan.trained_bits} bits the merge keeps only {score.kept:.1%} of the "
                f"training, so the trained layers get {following.trained_bits} bits."
            )
    raise Error(
        f"In {plan.usual.bits} bits the merge keeps only {score.kept:.1%} of the training (loss "
        f"{score.loss:.3f}, tuned {check.tuned_loss:.3f}), and {_LEAST_KEPT:.0%} is the least. "
        "Nothing was written. Leave --bits out, or pass more. To get a small model from a 16-bit "
        "base, quantize that first with mlx_lm.convert -q, and train on the result."
    )
