"""Reading a row to learn from, of any known form, as plain text or as a conversation."""

from collections.abc import Sequence
from typing import Any

from ..rows import BadRow, NoReplies, Row, from_json, is_blank, usual_name
from .columns import READ, VERDICTS, check_unused, has_input
from .messages import Chat, Message, chat_of, turns

JOINED = "have their input after the instruction"


def parse(row: Row) -> Chat | str:
    """Read a row in the form of its file's first."""
    keys = form_of(row)
    return _text(row) if keys == (row.features.text,) else conversation(row, keys)


def conversation(row: Row, keys: tuple[str, ...], also_used: Sequence[str] = ()) -> Chat:
    """Read a row of the form ``keys``. The caller takes care of the columns ``also_used``."""
    row.require(*keys)
    used, is_plain = [*keys, *also_used], False
    if keys == row.features[:2]:
        prompt, reply = turns(row, keys[0], "user"), turns(row, keys[1], "assistant")
        is_plain = isinstance(row.values[keys[0]], str) and isinstance(row.values[keys[1]], str)
        if keys[0] == "instruction" and is_plain and (key := input_key(row)):
            prompt = instruction(row)
            used.append(key)
            row.adjustments.add(JOINED)
        messages = prompt + reply
    elif len(keys) == 2:
        reply = [{"role": "assistant", "content": row.string(keys[1])}]
        messages = [*_history(row), *instruction(row), *reply]
        used += ["input", "history"]
        if input_key(row) == "context":
            used.append("context")
            row.adjustments.add(JOINED)
    else:
        messages = turns(row, keys[0], None)
    chat, more = chat_of(row, messages, is_plain)
    if len(row.values) > len(keys) + len(also_used):
        *prompts, last = (message["content"] for message in chat.messages)
        if chat.messages[-1]["role"] != "assistant":
            prompts.append(last)
        reasoning = [m["reasoning_content"] for m in messages[-1:] if "reasoning_content" in m]
        check_unused(row, used + more, [*prompts, *map(str, reasoning)], last)
    return chat


def form_of(row: Row) -> tuple[str, ...]:
    """Give the columns of the first form that the first row fills, or else at least has."""
    prompt, completion, chat, text = row.features
    forms = [(prompt, completion), (chat,), ("conversations",)]
    forms += [("instruction", "output"), ("instruction", "response")]
    is_all = row.config.train_on == "all" and row.config.train_mode == "sft"
    forms.insert(2 if is_all else 5, (text,))  # Alpaca's rows may have both.
    first = row.first
    for keys in forms:
        if first.get(keys[0]) is not None and first.get(keys[-1]) is not None:
            return keys
    for keys in forms:
        if first.keys() >= set(keys):
            return keys
    if row.config.train_mode == "kto":
        forms.remove((text,))
    wanted = "; ".join(" and ".join(map(repr, keys)) for keys in forms)
    hint = "For other names, set prompt_feature and completion_feature in --config"
    hint = mode_hint(row) + f". {hint}" * ("chosen" not in row.first)
    raise BadRow(f"a row needs one of: {wanted}. {columns_found(row)}{hint}")


def of_another_mode(row: Row, wanted: str) -> BadRow:
    """Give the error for a row that lacks the ``wanted`` columns of the run's mode."""
    mode = row.config.train_mode
    hint = mode_hint(row) or ". Give the columns those names"
    return BadRow(f"--train-mode {mode} needs {wanted}. {columns_found(row)}{hint}")


def mode_hint(row: Row) -> str:
    """Give a further sentence that names the mode for this file's rows, if that is another."""
    prompt, completion, chat, text = row.features
    names, mode = row.first.keys(), row.config.train_mode
    if "chosen" in names or "rejected" in names:
        modes, what = ["dpo", "orpo", "simpo"], "pairs"
    elif not VERDICTS.isdisjoint(map(usual_name, names)):
        modes, what = ["kto"], "answers that are labelled good or bad"
    elif mode not in ("sft", "grpo") and not names <= {*READ, *row.features, "answer"}:
        return ""  # The others may be what the mode needs, under other names.
    elif names & {completion, chat, text, "conversations", "output", "response"}:
        modes, what = ["sft"], "examples to imitate"
    elif prompt in names:
        modes, what = ["grpo"], "prompts whose answers a reward function judges"
    else:
        return ""
    verb = "add" if mode == "sft" else "use"
    return "" if mode in modes else f". For {what}, {verb} --train-mode {' or '.join(modes)}"


def columns_found(row: Row) -> str:
    """Show a row's columns, and what they tell of a table that was misread."""
    names = [name[:60] for name in row.values][:20]
    if len(names) == 1 and any(separator in names[0] for separator in ",;\t|"):
        return f"This one has {names}. A .csv file is separated by commas, and a .tsv file by tabs"
    has_header = not READ.isdisjoint(names)
    header = ". In a table, the first row must name the columns" * (not has_header)
    return f"This one has {names}{header}"


def input_key(row: Row) -> str | None:
    """Name the column that follows the instruction: Alpaca's ``input``, or Dolly's ``context``."""
    values = row.values
    if not is_blank(values.get("input")):
        return "input"
    is_text = isinstance(values.get("context"), str) and "context" not in row.config.allow_dropping
    is_new = is_text and not has_input(values["context"], [str(values["instruction"])])
    return "context" if is_new else None


def instruction(row: Row) -> list[Message]:
    """Give Alpaca's prompt, in which the input follows the instruction after a blank line."""
    keys = [
        key for key in ("instruction", input_key(row)) if key and not is_blank(row.values.get(key))
    ]
    parts = map(row.string, keys or ["instruction"])
    return [{"role": "user", "content": "\n\n".join(filter(str.strip, parts))}]


def _history(row: Row) -> list[Message]:
    history = from_json(row.values.get("history") or [], "'history'")
    pairs: list[Any] = history if isinstance(history, list) else [None]
    if not all(isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in pairs):
        raise BadRow("'history' must list pairs of a prompt and a reply")
    roles = ("user", "assistant")
    return [{"role": role, "content": pair[i]} for pair in pairs for i, role in enumerate(roles)]


def _text(row: Row) -> str:
    row.require(row.features.text)
    if row.config.train_on != "all":
        raise NoReplies("a row of plain text has no reply. Leave --mask-prompt out, or --train-on")
    if not (text := row.string(row.features.text)):
        raise BadRow("the text is empty. Remove the row")
    check_unused(row, [row.features.text], [text], "")
    return text
