"""Rows that are only a prompt, which the model completes, with further columns to judge that by."""

import datetime
import json
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

from .. import events
from ..errors import Error
from .chat.omissions import check_omissions, check_roles
from .chat.template import Template
from .dataset import Dataset
from .forms.columns import MEDIA
from .forms.formats import columns_found, mode_hint
from .forms.messages import Chat, chat_of, turns
from .rows import BadRow, Row, is_blank, usual_name
from .sources import Source, each_row
from .tokenizing import Encoded, Plain, Rendered, Templated

_OTHER_PROMPTS = ("question", "problem", "query")
_BESIDE_A_QUESTION = {"context", "passage", "input", "choices", "options"}
"""Beside a prompt, these are for the reward. Beside a question, they may be a part of it."""
_CURE = "Remove it, or put its text into the prompt"


class Prompts(Dataset):
    """Each sequence is a prompt, and then one made-up target that stands for its completion.

    Attributes:
        prompts: Each as it was given: a text, or a list of messages.
        columns: The other columns of each row. All rows have the same keys.
    """

    prompts: list[Any]
    columns: list[dict[str, Any]]

    def tokens(self, row: int) -> list[int]:
        """Give the ids of a prompt."""
        return list(self.sequence(row)[0][:-1].tolist())


class PromptReader:
    """Writes prompts as a model gets them when it generates."""

    def __init__(self, tokenizer: Any, date: datetime.date, limit: int) -> None:
        self._tokenizer, self._template, self._limit = tokenizer, Template(tokenizer, date), limit

    def read(self, split: str, sources: Sequence[Source]) -> Prompts:
        """Tokenize a split. A prompt that leaves no room is left out, since a part is no prompt."""
        adjustments, prompts, columns = Counter[str](), list[Any](), list[dict[str, Any]]()

        def encoded(row: Row) -> list[Encoded]:
            tokens = self._tokens(self.render(row))
            given = row.values[key := _prompt_key(row)]
            adjustments.update(row.adjustments)
            if len(tokens) < self._limit:
                prompts.append(given if isinstance(given, str) else turns(row, key, "user"))
                columns.append(_columns(row))
            if not len(prompts) % 1000:
                events.emit(events.Working(f"Tokenizing {split}", len(prompts)))
            return [Encoded([*tokens, 0], bytearray(len(tokens)) + b"\1")]

        found = Prompts(each_row(sources, encoded, adjustments), self._limit)
        blank = dict.fromkeys(name for each in columns for name in each)
        found.prompts, found.columns = prompts, [blank | each for each in columns]
        found.adjustments, found.has_replies = adjustments, False
        for each in found.columns:
            found.checksum = zlib.crc32(json.dumps(each, default=_type).encode(), found.checksum)
        if found.emptied and not len(found):
            raise Error(f"No {split} prompt leaves room for a completion. Raise --max-seq-length.")
        if found.emptied:
            events.warn(
                f"{found.emptied} of the {len(found.given)} {split} prompts fill --max-seq-length "
                f"{self._limit}, and are left out."
            )
        return found

    def render(self, row: Row) -> Rendered:
        """Give the text of a row's prompt, with the header of the reply."""
        key = _prompt_key(row)
        if key not in row.values:
            raise BadRow(
                f"--train-mode grpo needs a {key!r}. {columns_found(row)}. If the prompt has "
                f"another key, set prompt_feature in --config{mode_hint(row)}"
            )
        beside = _BESIDE_A_QUESTION if key != row.features.prompt else set()
        for name, value in row.values.items():
            if usual_name(name) in MEDIA | beside | {"chat_template_kwargs"} and not is_blank(
                value
            ):
                row.drop(name, f"the column {name!r} would not reach the model", _CURE)
        chat, _ = chat_of(row, turns(row, key, "user"), isinstance(row.values[key], str))
        contents = [message["content"] for message in chat.messages]
        if not any(map(str.strip, contents)):
            raise BadRow("the prompt is empty. Remove the row")
        if chat.messages[-1]["role"] == "assistant":
            raise BadRow("the prompt ends with a reply, which the model is to write. Take it out")
        if self._tokenizer.has_chat_template:
            return Templated(self._templated(chat, row), None)
        if chat.tools or not chat.is_plain:
            raise BadRow(
                "the model has no chat template for messages or tools. Use its instruct version, "
                "or write each prompt as text"
            )
        return Plain("\n\n".join(contents))

    def _templated(self, chat: Chat, row: Row) -> str:
        template, contents = self._template, [message["content"] for message in chat.messages]
        if len(contents) == 1 and not chat.tools and template.is_rendered(contents[0]):
            row.adjustments.add("already have the chat template, and do not get it again")
            return template.with_bos(contents[0])
        if any(map(template.is_rendered, contents)):
            raise BadRow("a message has the chat template's markers, and would get them again")
        check_roles(template, chat)
        text = template.render(chat, is_prompt=True)
        is_simple = not chat.tools and all(len(message) == 2 for message in chat.messages)
        if not (is_simple and all(content.strip() in text for content in contents)):
            check_omissions(template, chat, template.render(chat), row)
        return text

    def _tokens(self, prompt: Rendered) -> list[int]:
        try:
            prompt.text.encode()
        except UnicodeEncodeError:
            raise BadRow("the tokenizer cannot take half of a character. Remove it") from None
        tokens = self._tokenizer.encode(prompt.text, add_special_tokens=isinstance(prompt, Plain))
        return list(tokens[1:] if tokens[:2] == [self._tokenizer.bos_token_id] * 2 else tokens)


def _prompt_key(row: Row) -> str:
    if row.config.prompt_feature or row.features.prompt in row.first:
        return row.features.prompt
    for key in (key for key in row.first if usual_name(key) in _OTHER_PROMPTS):
        row.adjustments.add(f"have their prompt under {key!r}")
        return key
    return row.features.prompt


def _columns(row: Row) -> dict[str, Any]:
    """Give what reward functions get. The built-in ones know ``answer`` in that spelling."""
    columns = {name: x for name, x in row.values.items() if name != row.features.prompt}
    for name in (name for name in row.values if usual_name(name) == "answer"):
        columns.setdefault("answer", row.values[name])
    return columns


def _type(value: Any) -> str:
    """The text of an object that is not JSON may hold its address, which no later run has."""
    return type(value).__name__
