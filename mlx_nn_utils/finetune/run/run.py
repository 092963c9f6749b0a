"""A trained model, as the folder that holds it."""

import datetime
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from ..config import GRPO_OPTIONS, Config, overridden, weights_by_name, with_reward_funcs
from ..data import SPLITS, Dataset, Source, Sources, find_sources, is_local, source_of_rows
from ..errors import Error, refusing
from ..evaluation import Evaluation, compare
from ..evaluation.rewarding import with_completions
from ..events import Callback
from ..export import Exported, export
from ..model import adapters, pretrained
from ..objectives import Rollouts, make_objective
from ..runtime import running
from . import files, metrics, migrations, replacing

RowDicts = Iterable[Mapping[str, Any]]


class _Base(NamedTuple):
    """The model that a run was trained on, and whether the user has named one in its place."""

    fingerprint: str | None = None
    is_chosen: bool = False


@dataclass(frozen=True)
class Run:
    """Trained weights with their options. :func:`train` gives one, and so does :meth:`open`.

    Attributes:
        config: The options that it was trained with.
        weights_file: What it has trained; None stands for the base model.
        date: What chat templates took for today.
    """

    config: Config
    weights_file: Path | None
    date: datetime.date = field(default_factory=datetime.date.today)
    _rows: Sources = field(default_factory=dict, repr=False)
    """The rows that came from Python. They are never written to the folder."""
    _has_own_data: bool = field(default=True, repr=False)
    """Whether ``config.data`` is what it was trained on."""
    _base: _Base = field(default_factory=_Base, repr=False)
    _stamps: dict[Path, tuple[int, int]] = field(default_factory=dict, repr=False, compare=False)
    """Which file each path led to when this was made."""

    def __post_init__(self) -> None:
        if self.weights_file and self.weights_file not in self._stamps:
            self._stamps[self.weights_file] = _stamp(self.weights_file)

    @classmethod
    def open(cls, path: str | PathLike[str], **options: Any) -> "Run":
        """Open a folder of adapters, also one that ``mlx_lm.lora`` wrote, or a file in one.

        Nothing in the folder can turn on ``trust_remote_code`` or run code. Of its reward files,
        only those are run that this user has trained this folder with.

        Args:
            path: The folder, such as ``adapters`` or ``adapters/best``, or a numbered copy.
            options: Those of :class:`Config` to change, such as ``model``, ``data``,
                ``memory_budget`` and ``trust_remote_code``.
        """
        file = Path(path) if Path(path).is_file() else Path(path, files.WEIGHTS)
        folder = file.parent
        problem = f"Cannot open {folder / files.OPTIONS}"
        with refusing(problem, OSError, ValueError, TypeError, RecursionError):
            if replacing.is_unfinished(folder):
                with files.locked(folder):
                    replacing.finish(folder)
            for needed in (each for each in (file, folder / files.OPTIONS) if not each.exists()):
                raise Error(f"{needed} does not exist. Name a folder of adapters.")
            stored = dict(json.loads((folder / files.OPTIONS).read_bytes()))
            date = datetime.date.fromisoformat(stored.get("run_date") or str(datetime.date.today()))
        if not (stored.get("model") or options.get("model")):
            raise Error(f"{folder / files.OPTIONS} names no base model. Pass --model.")
        try:
            own = migrations.options_of(stored, folder)
        except Error as error:
            raise Error(f"{problem}: {error}") from None
        changes = {name: x for name, x in options.items() if name not in migrations.ARCHITECTURE}
        changes = ({"hf_dataset": None} if "data" in changes else {}) | changes
        if changes.get("train_mode") not in (None, own.get("train_mode")):
            for name in ("beta", *GRPO_OPTIONS):  # Each mode has its own.
                own.pop(name, None)
        config = Config(**overridden(own, changes) | {"adapter_path": folder})
        if own.get("reward_weights") and "reward_weights" not in changes:
            weights = weights_by_name(Config(**own), config.reward_funcs)
            config = config.model_copy(update={"reward_weights": weights})
        base = _Base(stored.get("base_fingerprint"), is_chosen="model" in changes)
        return cls(config, file, date, {}, "data" not in changes, base)

    @property
    def folder(self) -> Path:
        """Where it is."""
        return Path(self.config.adapter_path)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of ``metrics.jsonl``, each as a dict."""
        return metrics.read(self.folder / files.METRICS)

    def load(self) -> tuple[Any, Any]:
        """Give the trained model and its tokenizer, as ``mlx_lm.load`` would."""
        config = self.config
        with running(config, ()):
            pretrained.read_weights(model := self.load_lazily(), config.model, "stored", False)
        return model, pretrained.load_tokenizer(config.model, config.trust_remote_code)

    def evaluate(
        self,
        rows: RowDicts | None = None,
        samples: int = 16,
        *,
        reward_funcs: Iterable[Any] | None = None,
        callbacks: Iterable[Callback] = (),
    ) -> Evaluation:
        """Set the base model beside the trained one, within the memory budget.

        Args:
            rows: By default the run's test rows, or else its validation rows.
            samples: How many rows to show with both answers.
            reward_funcs: For ``grpo``, in place of the run's, whose weights they get by their
                names. A folder keeps no callable.
            callbacks: Each is called with each event.

        Returns:
            A dict. Its ``base`` and ``tuned`` each have ``loss`` and ``exact_match``, the share of
            rows whose greedy answer is the last reply; for pairs also ``accuracy``. For ``grpo``
            they have ``reward`` and ``greedy_reward``, and the ``loss`` is None. Each of its
            ``samples`` has ``prompt``, ``expected``, ``base`` and ``tuned``.
        """
        config = with_reward_funcs(self.config, reward_funcs)
        if len(self.config.reward_weights) == len(self.config.reward_funcs):
            weights = weights_by_name(self.config, config.reward_funcs)
            config = config.model_copy(update={"reward_weights": weights})
        run = replace(self._with_rows("test", rows), config=config)
        with running(self.config, callbacks):
            return compare(run, *run.held_out("test", "valid"), samples)

    def export(
        self,
        to: str | PathLike[str],
        format: str = "mlx",
        bits: int | None = None,
        *,
        rows: RowDicts | None = None,
        overwrite: bool = False,
        callbacks: Iterable[Callback] = (),
    ) -> Exported:
        """Write the trained model for use elsewhere, within the memory budget.

        A merge is checked against the trained model. One that keeps less than 95% of the training
        gets more bits in its trained layers, or is refused if ``bits`` is given.

        Args:
            to: The folder to write, or for GGUF the file.
            format: ``"mlx"`` or ``"gguf"`` for a merged model, or ``"peft"`` for an adapter.
            bits: Those of each weight; by default the base model's.
            rows: Those to calibrate and check on; by default the run's.
            overwrite: Whether to replace a model that is there.
            callbacks: Each is called with each event.

        Returns:
            Its ``path``, the share of the training that it has ``kept``, its ``loss`` beside the
            ``tuned_loss``, its ``bits``, as ``usage`` the lines that run it, and as ``checked_on``
            the split of the check's rows, which is None for built-in chats.
        """
        with running(self.config, callbacks):
            return export(self._with_rows("train", rows), to, format, bits, overwrite)

    # What evaluation and export ask of a run.

    def load_lazily(self) -> Any:
        """Give the trained model in eval mode, with its weights not yet read."""
        if self.weights_file and _stamp(self.weights_file) != self._stamps[self.weights_file]:
            raise Error(
                f"{self.weights_file} has been replaced or removed since this run was opened. Open "
                "the folder again with Run.open."
            )
        model = pretrained.load_lazily(self.config.model, self.config.trust_remote_code)
        if not self._base.is_chosen and self.has_other_base:
            raise Error(
                f"{self.config.model} now has other weights than {self.folder} was trained on. "
                "Pass --model with the right one, or with this one if you mean it."
            )
        return adapters.for_inference(model, self.config, self.weights_file)

    @property
    def has_other_base(self) -> bool:
        """Whether the model is known not to be the one that it was trained on."""
        known = self._base.fingerprint
        return known is not None and known != pretrained.fingerprint(self.config.model)

    def with_weights(self, file: str | Path | None) -> "Run":
        """Give this run with other trained weights, or with none."""
        return replace(self, weights_file=None if file is None else Path(file))

    def held_out(self, *splits: str) -> tuple[str, list[Source]]:
        """Give the first of these splits that has rows, and its sources."""
        sources = self._sources(SPLITS if self._has_own_data else splits)
        for split in (split for split in splits if sources.get(split)):
            return split, sources[split]
        names = " or ".join(f"{split}.jsonl" for split in splits)
        raise Error(
            f"There are no {' or '.join(splits)} rows in {self.config.data or 'this run'}. Pass "
            f"--data with a file of held-out rows or a folder with {names}, or in Python pass rows."
        )

    def dataset(self, split: str) -> Dataset | None:
        """Give the tokens of a split, or None if its rows are gone."""
        try:
            sources = self._sources(SPLITS)
        except Error:
            if not self._has_own_data:  # The user has just named them.
                raise
            return None
        if not sources.get(split):
            return None
        config = self.config.model_copy(update={"mlx_lm_batches": False})
        objective = make_objective(config, {split: sources[split]}, self.date)
        if isinstance(objective, Rollouts) and objective.sets[split]:
            return with_completions(self, objective, split)
        return objective.sets[split] or None

    def _with_rows(self, split: str, rows: RowDicts | None) -> "Run":
        if rows is None:
            return self
        return replace(self, _rows={split: [source_of_rows("rows", rows, self.config)]})

    def _sources(self, splits: tuple[str, ...]) -> Sources:
        config = self.config
        if self._rows or not (config.data or config.hf_dataset):
            return self._rows
        if self._has_own_data and is_local(config) and not Path(config.data).exists():
            raise Error(
                f"The run's data, {config.data}, is not here. Go to the folder in which it was "
                "trained, or pass --data."
            )
        return find_sources(config, splits)


def _stamp(file: Path) -> tuple[int, int]:
    status = file.stat() if file.exists() else None
    return (status.st_size, status.st_mtime_ns) if status else (0, 0)
