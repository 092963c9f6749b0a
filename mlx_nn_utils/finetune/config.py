"""What the user asks for. The flags, the YAML keys and their reference page come from here."""

import difflib
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from ..state.boundary import Opaque
from .errors import Error
from .option_types import (
    AnyCase,
    Argument,
    Count,
    CountOrAll,
    CountOrZero,
    Functions,
    Length,
    Names,
    Numbers,
    Positive,
    Rate,
    Scale,
    Seed,
    Share,
    Size,
    Switch,
    Text,
    Whole,
    reward_name,
)

Optimizer = Literal["adam", "adamw", "muon", "sgd", "adafactor", "adam8bit", "adamw8bit"]

TrainMode = Literal["sft", "dpo", "orpo", "simpo", "kto", "grpo"]

_DEFAULT_BETAS = {"simpo": 2.0, "grpo": 0.0}
"""Those of the modes whose beta is not the field's own default."""

GRPO_OPTIONS = (
    *("reward_funcs", "reward_weights", "num_generations", "max_completion_length"),
    *("temperature", "loss_type"),
)

_LEAST_BUDGET = 10**5
"""A smaller number of bytes is surely meant as megabytes or gigabytes."""


class InvalidOption(Error):
    """A value that the option ``name`` cannot have. ``fault`` goes on after the name."""

    def __init__(self, name: str, fault: str) -> None:
        super().__init__(name + fault)
        self.name, self.fault = name, fault


class _Frozen(BaseModel, Opaque):
    """It never changes, so a loss that reads it need not have it searched."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _leave_out_empty_values(cls, given: Any) -> Any:
        """An empty value stands for the default."""
        is_mapping = isinstance(given, dict)
        return {key: x for key, x in given.items() if x is not None} if is_mapping else given

    def _settle(self, **values: Any) -> None:
        """Fill in what follows from the other values, while this object is being made."""
        vars(self).update(values)


class LoraParameters(_Frozen):
    """The adapters. Each key may be left out."""

    rank: Count = 8
    """The rank of each adapter."""
    scale: Scale = 20.0
    """What an adapter's output is multiplied by."""
    alpha: Scale | None = Field(default=None, exclude=True)
    """In place of `scale`, as in PEFT: the scale times the rank."""
    dropout: Share = 0.0
    """The dropout before each adapter. Only `sft` runs with it."""
    keys: Names | None = None
    """The layers to adapt, such as `[self_attn.q_proj, mlp.up_proj]`; by default all."""

    @model_validator(mode="after")
    def _take_alpha(self) -> "LoraParameters":
        if self.alpha and "scale" in self.model_fields_set and self.scale * self.rank != self.alpha:
            raise Error("lora_parameters has a scale and an alpha that disagree. Leave one out.")
        self._settle(scale=self.alpha / self.rank if self.alpha else self.scale, alpha=None)
        return self

    @property
    def has_scale(self) -> bool:
        """Whether the scale was given, and is not just the default."""
        return bool(self.model_fields_set & {"scale", "alpha"})


class LearningRateSchedule(_Frozen):
    """A schedule, which advances once for each update."""

    name: Text
    """One of MLX's schedules, such as `cosine_decay`."""
    arguments: Argument
    """Its arguments, of which the first is the rate, such as `[1e-4, 200]`."""
    warmup: CountOrZero = 0
    """The updates before it, in which the rate rises."""
    warmup_init: Rate = 0.0
    """The rate that the warmup starts from."""


class Config(_Frozen):
    """The options of a run, which are the YAML keys of the ``lora`` command. It never changes.

    Raises:
        Error: If a name is unknown, a value is out of range, or two options contradict each other.
    """

    model: Text = "Qwen/Qwen3-0.6b"
    """A model's folder, or its name on the hub."""
    trust_remote_code: Switch = False
    """Run the model's and the tokenizer's own code."""
    dtype: Annotated[Literal["auto", "stored", "float32"], AnyCase] = "auto"
    """What to compute in. `auto` is float32 on a CPU if the budget has room, and else as stored."""

    data: Text = "mlx-community/WikiSQL"
    """A file, a folder with `train.jsonl`, or a dataset on the hub."""
    train_on: Annotated[Literal["all", "replies", "last"], AnyCase] = "all"
    """The tokens that are targets: all, those of each reply, or those of the last."""
    mask_prompt: Switch = False
    """The same as `--train-on last`."""
    max_seq_length: Length = 2048
    """The tokens after which a row is truncated."""
    mlx_lm_batches: Switch = False
    """Use mlx-lm's tokens, masks and batches, faults included."""

    train_mode: Annotated[TrainMode, AnyCase] = "sft"
    """Learn targets (`sft`), pairs (`dpo`, `orpo`, `simpo`), labels (`kto`) or rewards (`grpo`)."""
    beta: Rate = 0.1
    """The beta in the loss of a mode other than `sft`. `simpo` has 2 by default, and `grpo` 0."""
    fine_tune_type: Annotated[Literal["lora", "dora", "full"], AnyCase] = "lora"
    """Train adapters, or the model's own weights."""
    num_layers: Whole = 16
    """The last blocks to train; -1 for all."""
    rank: Count | None = Field(default=None, exclude=True)
    """The rank of the adapters: short for `rank` in `lora_parameters`."""
    train_embeddings: Switch = False
    """Train the embedding and the head too. `full` adds the last norm and all blocks."""

    reward_funcs: Functions = ()
    """For `grpo`: any of `exact`, `number` and `file.py:function`."""
    reward_weights: Numbers = ()
    """What each reward is multiplied by, before they are added; by default 1."""
    num_generations: Length = 8
    """The completions that are sampled for each prompt, and compared with each other."""
    max_completion_length: Count = 256
    """The tokens after which a completion is cut off."""
    temperature: Positive = 1.0
    """The temperature at which completions are sampled and scored."""
    loss_type: Annotated[Literal["dapo", "grpo", "dr_grpo"], AnyCase] = "dapo"
    """Take the mean over all tokens, over each completion first, or over the most tokens."""

    optimizer: Annotated[Optimizer, AnyCase] = "adam"
    """The optimizer. The 8-bit ones save memory, and change the results slightly."""
    learning_rate: Rate = 1e-5
    """The rate, unless `lr_schedule` is given."""
    iters: Count | None = None
    """The batches to train on; 1000 unless `--epochs` is given."""
    epochs: Positive | None = None
    """The passes over the data, in place of `--iters`."""
    batch_size: Count = 4
    """The rows of a batch, over all ranks. For `grpo`, the prompts."""
    grad_accumulation_steps: Count = 1
    """The batches of one update. Those that are left at the end make a smaller one."""
    max_grad_norm: Positive | None = None
    """Scale larger gradients down to this norm."""
    seed: Seed = 0
    """For the adapters, dropout and the order of the data."""

    steps_per_report: Count = 10
    """The batches between two reports."""
    steps_per_eval: Count = 200
    """The batches between two validations."""
    val_batches: CountOrAll | None = None
    """The batches of a validation; by default all."""
    test_batches: CountOrAll | None = None
    """The batches of the test; by default all."""
    keep_best: Switch = False
    """Keep the adapters of the best validation loss, or reward, in `best/`."""
    patience: Count | None = None
    """Stop early, after so many validations in a row that were no better."""
    report_to: Names = ()
    """Any of `tensorboard`, `wandb` and `swanlab`."""
    project_name: Text | None = None
    """The project in wandb or swanlab."""

    adapter_path: Text = "adapters"
    """The folder of the run."""
    save_every: Count = 100
    """The batches between two saves."""
    resume: Switch = False
    """Go on from the last save in the folder, to the same bits."""
    overwrite: Switch = False
    """Replace the folder's run once this one's first save is whole. `--resume` overrides it."""
    resume_adapter_file: Text | None = None
    """Start a new run from these trained weights."""

    memory_budget: Size | None = None
    """All the memory that MLX may take on each rank, such as `6GB` or `512MiB`."""
    master_weights: Switch = False
    """Keep float32 copies of 16-bit weights, in place of rounding their updates stochastically."""
    update_in_backward: Switch = False
    """Free each gradient early, even if all would fit."""
    shard_state: Switch = False
    """Give each rank a shard of the optimizer's state."""
    grad_checkpoint: Switch = False
    """Has no effect: the budget decides what is recomputed."""
    clear_cache_threshold: Size = 0
    """The size above which MLX's cache is cleared. At 0, only a new shape of batch clears it."""

    lora_parameters: LoraParameters = LoraParameters()
    """The adapters' settings."""
    lr_schedule: LearningRateSchedule | None = None
    """A schedule in place of `learning_rate`."""
    optimizer_config: dict[Optimizer, dict[str, Argument] | None] = {}
    """Each optimizer's further arguments, such as `{adamw: {weight_decay: 0.1}}`."""
    hf_dataset: Any = None
    """Datasets on the hub and their splits, as in mlx-lm."""
    prompt_feature: Text | None = None
    """The column that holds the prompt."""
    completion_feature: Text | None = None
    """The column that holds the completion."""
    text_feature: Text | None = None
    """The column that holds plain text."""
    chat_feature: Text | None = None
    """The column that holds the messages."""
    allow_dropping: Names = ()
    """The parts of rows that may be left out, by the names that a refusal gives them."""

    def __init__(self, /, **options: Any) -> None:
        try:
            super().__init__(**options)
        except ValidationError as error:
            raise _first_fault(error) from None

    @model_validator(mode="after")
    def _reconcile(self) -> "Config":
        if contradiction := next(iter(self._contradictions()), None):
            raise Error(contradiction)
        if "beta" not in self.model_fields_set:
            self._settle(beta=_DEFAULT_BETAS.get(self.train_mode, self.beta))
        train_on = "last" if self.mask_prompt else self.train_on
        self._settle(train_on=train_on, mask_prompt=train_on == "last")
        self._settle(iters=self.iters or (None if self.epochs else 1000))
        self._settle(optimizer_config={k: x for k, x in self.optimizer_config.items() if x})
        if self.fine_tune_type == "full":
            self._settle(lora_parameters=LoraParameters())
        is_whole = self.train_embeddings and self.fine_tune_type == "full"
        if is_whole and "num_layers" not in self.model_fields_set:
            self._settle(num_layers=-1)
        return self

    @model_validator(mode="before")
    @classmethod
    def _move_rank(cls, given: Any) -> Any:
        """Put ``rank`` into ``lora_parameters``, before an ``alpha`` there is divided by it."""
        if not isinstance(given, dict) or given.get("rank") is None:
            return given
        lora = given.get("lora_parameters") or {}
        lora = lora.model_dump() if isinstance(lora, LoraParameters) else lora
        is_mapping = isinstance(lora, dict)
        return given | {"lora_parameters": lora | {"rank": given["rank"]}} if is_mapping else given

    def _contradictions(self) -> Iterable[str]:
        if self.iters and self.epochs:
            yield "--iters and --epochs both say how long to train. Leave one out."
        if self.train_mode != "sft" and self.mlx_lm_batches:
            yield "mlx-lm has batches only for --train-mode sft. Leave --mlx-lm-batches out."
        if self.train_mode == "sft" and self.beta != Config.model_fields["beta"].default:
            yield "--beta has no effect in sft. Add --train-mode dpo or another, or leave it out."
        if self.train_mode != "grpo" and not self.beta:
            yield f"--train-mode {self.train_mode} needs a --beta above 0. Raise it."
        for name in GRPO_OPTIONS if self.train_mode != "grpo" else ():
            if getattr(self, name) != Config.model_fields[name].default:
                yield f"{flag(name)} is only for --train-mode grpo. Add that, or leave it out."
        if self.mask_prompt and "train_on" in self.model_fields_set and self.train_on != "last":
            yield f"--mask-prompt means --train-on last, not {self.train_on}. Leave it out."
        if self.mlx_lm_batches and self.train_on == "replies":
            yield "mlx-lm's batches have no --train-on replies. Start a run without them."
        if self.rank and self.fine_tune_type == "full":
            yield "--fine-tune-type full has no adapters, and so no --rank. Leave one out."
        if self.memory_budget is not None and self.memory_budget < _LEAST_BUDGET:
            yield f"--memory-budget {self.memory_budget} needs a unit, such as 6GB or 512MiB."

    def replace(self, **changes: Any) -> "Config":
        """Give a copy with other values, which are checked as the first ones were."""
        by_mode = {"beta"} - self.model_fields_set
        return Config(**overridden(self.model_dump(exclude=by_mode), changes))

    def as_json(self) -> dict[str, Any]:
        """Give the options as JSON holds them, without empty keys in their mappings."""
        values = self.model_dump(mode="json", exclude_none=True, fallback=str)
        return dict.fromkeys(self.model_dump()) | values


YAML_ONLY = list(Config.model_fields)[list(Config.model_fields).index("lora_parameters") :]
"""The options that have no flag."""

_RIVALS = (("iters", "epochs"), ("mask_prompt", "train_on"))


def overridden(options: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Join two sets of options. Of two ways to say one thing, a change to either replaces both."""
    outdated = {name for pair in _RIVALS if changes.keys() & pair for name in pair}
    return {name: x for name, x in options.items() if name not in outdated} | changes


def with_reward_funcs(config: Config, functions: Any) -> Config:
    """Give ``config`` the reward functions that come from Python, if there are any."""
    if not functions:
        return config
    listed = [functions] if callable(functions) or isinstance(functions, str) else list(functions)
    checked = Config(train_mode="grpo", reward_funcs=listed).reward_funcs
    return config.model_copy(update={"reward_funcs": checked})


def weights_by_name(saved: Config, functions: tuple[Any, ...]) -> tuple[float, ...]:
    """Give each of ``functions`` the weight that the one of its name has in a saved run."""
    old, new = (list(map(reward_name, each)) for each in (saved.reward_funcs, functions))
    if old == new or not saved.reward_weights:
        return saved.reward_weights
    if not all(old.count(name) == 1 for name in new):
        raise Error(
            f"The run has weights for the reward functions {', '.join(old)}. Name those, or pass "
            "--reward-weights too. In Python, pass both to Run.open."
        )
    return tuple(saved.reward_weights[old.index(name)] for name in new)


def flag(name: str) -> str:
    """Spell an option as on the command line, if it has a flag."""
    return name if name in YAML_ONLY else f"--{name.replace('_', '-')}"


def _first_fault(error: ValidationError) -> Error:
    fault = error.errors()[0]
    if isinstance(cause := fault.get("ctx", {}).get("error"), Error):
        return cause
    name, *keys = (str(key) for key in fault["loc"] if key != "[key]")
    inner = "".join(f".{key}" for key in keys)
    if fault["type"] == "extra_forbidden":
        return InvalidOption(name, f"{inner} is no option. {_suggestion([name, *keys][-1])}")
    if fault["type"] == "missing":
        return InvalidOption(name, f" needs the key {keys[-1]}.")
    wanted = cause or "a mapping, such as {key: value}"
    if fault["type"] == "literal_error":
        wanted = "one of " + fault["ctx"]["expected"].replace("'", "").replace(" or ", ", ")
    return InvalidOption(name, f"{inner} cannot be {fault['input']!r}: it must be {wanted}.")


def nearest_option(key: str) -> str | None:
    """Give the option that a misspelt or misplaced ``key`` probably means."""
    places = {key: f"lora_parameters.{key}" for key in LoraParameters.model_fields}
    places |= {key: f"lr_schedule.{key}" for key in LearningRateSchedule.model_fields}
    places |= {name: name for name in Config.model_fields} | {"lr": "learning_rate"}
    return next((places[near] for near in difflib.get_close_matches(key, places, 1, 0.66)), None)


def _suggestion(key: str) -> str:
    near = nearest_option(key)
    return f"Did you mean {near}?" if near else "docs/reference/options.md lists them."
