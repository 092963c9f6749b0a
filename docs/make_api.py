"""Write the API's pages in docs/reference from the docstrings. Run: python docs/make_api.py"""

import ast
import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import mlx_nn_utils

FOLDER = Path(__file__).with_name("reference")
NOTICE = "<!-- Written by make_api.py from the docstrings. Edit those. -->"
INTRODUCTION = """`mlx_nn_utils` exports all of this. Its other submodules are private, except
[`finetune`](finetune.md). A *tree* is dicts, lists and tuples, nested in any way. `help()` shows
examples too."""
TOPICS = {
    "training": "Training",
    "planning": "Memory budgets",
    "offloading": "Weights on disk",
    "optimizers": "8-bit optimizers",
    "lm": "Language models",
    "recompute": "Gradient checkpointing",
    "policies": "Policies",
    "state": "Python state",
    "chunking": "Chunks and cut points",
    "trees": "Trees",
    "distributed": "Distributed training",
    "mirror": "The gem's twins",
}
PUBLIC = {
    "Config": {"replace"},
    "Run": {"open", "config", "folder", "metrics", "load", "evaluate", "export"},
}
"""The members that users may rely on, of the classes that have others too."""


def exports() -> Iterator[tuple[str, Any]]:
    for name in mlx_nn_utils.__all__:
        value = getattr(mlx_nn_utils, name)
        if inspect.ismodule(value):
            inner = (each for each in value.__all__ if each != "Policy")
            yield from ((f"{name}.{each}", getattr(value, each)) for each in inner)
        else:
            yield name, value


def signature(name: str, value: Any) -> str:
    parameters = inspect.signature(value).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return name + re.sub(r"<function (\w+) .*?>", r"\1", str(inspect.Signature(bare)))


def markdown(value: Any) -> str:
    """Turn a docstring's roles and its sections, in Google's style, into Markdown."""
    text = re.sub(r":\w+:`", "`", inspect.getdoc(value) or "").replace("``", "`")
    first, *rest = re.split(r"^(Args|Attributes|Returns|Raises|Example):\n", text, flags=re.M)
    parts = [first.strip()]
    for title, indented in zip(rest[::2], rest[1::2], strict=True):
        body = textwrap.dedent(indented).strip()
        if title == "Returns":
            parts.append(f"Returns: {body}")
        elif title != "Example":
            items = re.sub(r"^(\S+):", r"- `\1`:", body, flags=re.M).replace("\n    ", "\n  ")
            parts.append(items if title == "Args" else f"{title}:\n\n{items}")
    return "\n\n".join(parts)


def fields(cls: type) -> str:
    """List the fields of a named tuple, each with the string that follows it."""
    (node,) = ast.parse(inspect.getsource(cls)).body
    pairs: Any = pairwise(getattr(node, "body", ()))
    return "\n".join(
        f"- `{ast.unparse(field.target)}`: {ast.literal_eval(after.value).replace('``', '`')}"
        for field, after in pairs
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    )


def entry(name: str, value: Any) -> Iterator[str]:
    yield f"### {name}"
    is_class, public = inspect.isclass(value), PUBLIC.get(name)
    if not is_class or re.search(r"^ +Args:", value.__doc__, re.M):
        yield f"`{signature(name, value)}`"
    text = markdown(value)
    for field in dataclasses.fields(value) if public and dataclasses.is_dataclass(value) else ():
        if public and field.name not in public:
            text = re.sub(rf"\n- `{field.name}`.*", "", text)
    yield text
    if hasattr(value, "_fields"):
        yield fields(value)
    for key in vars(value) if is_class else ():
        if key in public if public else key[0] != "_" or key == "__call__":
            yield from member(f"{name}.{key}", getattr(value, key))


def member(label: str, value: Any) -> Iterator[str]:
    is_callable = inspect.isfunction(value) or inspect.ismethod(value)
    if value.__doc__ and (is_callable or isinstance(value, property)):
        yield f"**`{signature(label, value) if is_callable else label}`**"
        yield markdown(value)


def api_page() -> str:
    found = sorted(exports(), key=lambda item: (inspect.isclass(item[1]), item[0]))
    parts = ["# The library's API", NOTICE, INTRODUCTION]
    for place, title in TOPICS.items():
        parts.append(f"## {title}")
        for name, value in found:
            parts += entry(name, value) if value.__module__.split(".")[1] == place else []
    return "\n\n".join(parts) + "\n"


def finetune_page() -> str:
    from mlx_nn_utils import finetune  # It needs the lora extra, unlike the rest.

    parts = ["# The API of `finetune`", NOTICE, "## Functions and classes"]
    for name in sorted(set(finetune.__all__) - {"events"}, key=lambda name: (name.istitle(), name)):
        parts += entry(name, getattr(finetune, name))
    kinds = (each for each in vars(finetune.events).values() if dataclasses.is_dataclass(each))
    lines = (
        f"- `{signature(kind.__name__, kind)}`: {markdown(kind).splitlines()[0]}"
        for kind in kinds
        if isinstance(kind, type) and not kind.__subclasses__()
    )
    parts += ["## Events", "Callbacks get these classes of `finetune.events`.", "\n".join(lines)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    (FOLDER / "api.md").write_text(api_page())
    (FOLDER / "finetune.md").write_text(finetune_page())
