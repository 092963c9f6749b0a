"""The columns that we know, and making sure that the unused ones of a row do not matter."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ..rows import Features, Row, is_blank, usual_name

READ = {"prompt", "completion", "messages", "text", "conversations", "chosen", "rejected"}
READ |= {"instruction", "input", "output", "history", "system", "system_prompt", "tools"}
READ |= {"question", "query", "response", "context", "functions"}
"""Those that some form reads."""

_SYSTEM = {"system", "system_prompt", "systemprompt", "system_message", "system_instruction"}
_TOOLS = {"tools", "functions"}
_REPLIES = {"completion", "output", "response"}
THOUGHTS = {"reasoning_content", "reasoning", "reasoning_details", "thinking", "think"}
THOUGHTS |= {"thought", "thoughts", "cot", "complex_cot", "chain_of_thought"}
_PROMPTS = {"instruction", "input", "question", "query", "context", "passage", "history"}
_PROMPTS |= {"document", "documents", "problem", "choices", "options", *_SYSTEM, *_TOOLS}
_OTHER_TEXT = {"prompt", "text", "messages", "conversations", *_REPLIES, *THOUGHTS}
"""Those whose text is meant for the model."""

MEDIA = {
    f"{kind}{end}" for kind in ("image", "video", "audio") for end in ("", "s", "_url", "_path")
}
_SETTINGS = {"chat_template_kwargs", "loss_mask", "completion_mask", "assistant_masks", "mask"}
VERDICTS = {"label", "kto_tag"}
GOOD = {"true", "1", "1.0", "yes", "good", "chosen", "desirable", "\N{THUMBS UP SIGN}"}
BAD = {"false", "0", "0.0", "-1", "-1.0", "no", "bad", "rejected", "undesirable"}
GOOD |= {f"thumbs{gap}up" for gap in ("", *" _-")}
BAD |= {f"thumbs{gap}down" for gap in ("", *" _-")} | {"\N{THUMBS DOWN SIGN}"}
_UNKNOWN_LABEL = (
    "have a label that is ignored, so their replies are learnt as good ones. If it marks bad "
    "replies, make it true or false, and add --train-mode kto"
)

_SHORT = 8
"""Fewer characters are part of another text by chance, unless they are a word of it."""
_SHORT_INPUT = 20
"""An input of fewer may be a word of its instruction by chance, too."""


class Spelling:
    """Gives known columns their usual names, whatever their case and the spaces around them."""

    def __init__(self, features: Features) -> None:
        self._usual = {usual_name(name): name for name in (*READ, *features)}
        self._right = set[str]()

    def usual(self, values: dict[str, Any]) -> dict[str, Any]:
        """Give ``values`` itself if no name changes. Of two spellings, the usual one counts."""
        if values.keys() <= self._right:
            return values
        renamed = {}
        for key, value in values.items():
            name = self._usual.get(usual_name(key), key)
            renamed[key if name in values or name in renamed else name] = value
            if name == key:
                self._right.add(key)
        return values if renamed.keys() == values.keys() else renamed


def check_unused(row: Row, used: Collection[str], prompts: Sequence[str], reply: str) -> None:
    """Raise if a column that is not ``used`` has text of its own, or changes what the row means.

    Args:
        row: It learns which columns are ignored.
        used: The columns that the text comes from.
        prompts: The text before the last reply; or all, if the row is plain text.
        reply: The last reply.
    """
    for key, value in row.values.items():
        if key in used:
            continue
        row.ignored.add(key)
        if is_blank(value):
            continue
        name, word = usual_name(key), "" if isinstance(value, (list, dict)) else str(value)
        if name in MEDIA and word.strip() != "[]":
            row.drop(key, f"the row has {key!r}, but only text is trained on", "Remove such rows")
        elif name in _SETTINGS and word.strip() != "{}":
            row.drop(key, f"the column {key!r} cannot be honored", "Remove it")
        elif name == "weight" and word.strip() not in ("1", "1.0"):
            fault = f"the row has the weight {value!r}, but all count alike"
            row.drop(key, fault, "Remove such rows", "give them the weight 1")
        elif name in VERDICTS and _is_bad(word, reply) and "chosen" not in used:
            fault = f"{key!r} is {value!r}, so this reply is not one to learn"
            cure = "Add --train-mode kto, or remove such rows"
            row.drop(key, fault, cure, "learn their replies as if they were good")
        elif name in VERDICTS and "chosen" not in used and _may_be_bad(word, reply):
            row.remarks.add(_UNKNOWN_LABEL)
        elif name in _PROMPTS or name in _OTHER_TEXT:
            texts = prompts if name in _PROMPTS else [*prompts, reply]
            is_chosen = row.config.text_feature in used  # The user has named the one column.
            is_there = (has_input if name in ("input", "context") else is_within)(value, texts)
            if not (is_chosen or is_there or _is_copy(row, name, word, reply)):
                fault = f"the text of the column {key!r} would not reach the model"
                row.drop(key, fault, _cure(key, next(iter(used)), bool(reply)))


def _cure(key: str, first: str, has_reply: bool) -> str:
    """Say where a column's text belongs, in a row whose ``first`` used column is given."""
    if (name := usual_name(key)) in THOUGHTS:
        return "Start the reply with it, between <think> and </think>"
    if name in _REPLIES and has_reply:
        return "Put it into the reply"
    if name in _SYSTEM and has_reply:
        return "Give the row one system prompt, in a column named 'system'"
    if name in _TOOLS and has_reply:
        return "Give the row one list of tools, in a column named 'tools'"
    if first != "chosen":
        return f"Put it into {first!r}"
    if has_reply:
        return "Put it into the prompt of both sides"
    return f"If it is the prompt, put prompt_feature: {key} into --config"


def has_input(value: Any, texts: Sequence[str]) -> bool:
    """Tell whether ``texts`` repeat an input. A short one is in quotes, or stands alone."""
    if isinstance(value, (list, dict)) or not 0 < len(str(value).strip()) < _SHORT_INPUT:
        return is_within(value, texts)
    part = re.escape(str(value).strip())
    pattern = rf"""["'`]{part}["'`]|(^|[^\w\s,])[ \t]*{part}[^\w\n]*$"""
    return any(re.search(pattern, text, re.MULTILINE) for text in texts)


def is_within(value: Any, texts: Sequence[str]) -> bool:
    """Tell whether all the text in ``value`` is also in ``texts``, apart from white space."""
    each = {" ".join(text.split()) for text in texts}
    whole = " ".join(" ".join(texts).split())
    for part in (" ".join(text.split()) for text in _strings(value)):
        if not part or part in each:
            continue
        is_word = len(part) < _SHORT and part.isascii()
        if not (re.search(rf"(?<!\w){re.escape(part)}(?!\w)", whole) if is_word else part in whole):
            return False
    return True


def _is_bad(verdict: str, reply: str) -> bool:
    """Beside plain text, or as a copy of the reply, a label is a class."""
    verdict = verdict.strip().lower()
    return (
        verdict in BAD and verdict != reply.strip().lower() and (bool(reply) or verdict == "false")
    )


def _may_be_bad(verdict: str, reply: str) -> bool:
    verdict = verdict.strip().lower()
    return bool(reply) and verdict not in GOOD and verdict not in reply.lower()


def _is_copy(row: Row, name: str, text: str, reply: str) -> bool:
    """Tell the whole row written out with headings, as Alpaca's ``text`` is."""
    core = row.values.get("instruction") or reply
    return name in ("text", "prompt") and bool(core) and is_within(core, [text])


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [x for key, x in value.items() if key in ("content", "value", "text")] or list(
            value.values()
        )
    if isinstance(value, list):
        for item in value:
            yield from _strings(item)
    elif value is not None:
        yield str(value)
