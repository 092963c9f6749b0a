"""Write docs/reference/options.md from finetune.Config. Run: python docs/make_options.py"""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from mlx_nn_utils.commands.lora import VERBS
from mlx_nn_utils.finetune.config import YAML_ONLY, Config, LearningRateSchedule, LoraParameters

PAGE = Path(__file__).parent / "reference/options.md"
INTRODUCTION = """# Options of fine-tuning

<!-- Written by make_options.py from finetune.Config. Edit that. -->

An option such as `batch_size` is a YAML key, an argument of `finetune.Config`, and the flag
`--batch-size` of `mlx-nn-utils lora`. Defaults are in parentheses. In sizes, `GB` and `MB` are
powers of 1,000, and `GiB` and `MiB` of 1,024.
"""
MAPPINGS: dict[str, type[BaseModel]] = {
    "lora_parameters": LoraParameters,
    "lr_schedule": LearningRateSchedule,
}


def item(name: str, field: FieldInfo) -> str:
    """Give an option's default, its description, and any choices that this leaves out."""
    text = field.description or ""
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    if not all(f"`{choice}`" in text for choice in choices):
        text += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
    is_shown = type(field.default) in (str, int, float)
    default = " (required)" if field.is_required() else f" (`{field.default}`)" * is_shown
    return f"- `{name}`{default}: {text}"


def items(model: type[BaseModel], names: list[str]) -> Iterator[str]:
    for name in names:
        yield item(name, model.model_fields[name])
        if inner := MAPPINGS.get(name):
            yield from (f"  {line}" for line in items(inner, list(inner.model_fields)))


def page() -> str:
    with_flags = [name for name in Config.model_fields if name not in YAML_ONLY]
    sections = {
        "Only for the command": [f"- `{verb}`: {summary}." for verb, summary in VERBS.items()],
        "With a flag": list(items(Config, with_flags)),
        "Without a flag": list(items(Config, YAML_ONLY)),
    }
    parts = (f"\n## {title}\n\n" + "\n".join(lines) + "\n" for title, lines in sections.items())
    return INTRODUCTION + "".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
