"""What each objective makes of a row: first text with its targets, and then tokens and masks."""

import datetime
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from ..config import Config
from .chat.rendering import CLOSED, READY_MADE, Renderer
from .chat.targets import STOPPED
from .chat.template import Template, shared
from .forms import formats, labels, pairs
from .forms.messages import REASONING, Chat
from .rows import BadRow, Row
from .tokenizing import BatchTokenizer, Encoded, Plain, Rendered, Templated

_SAID = ("tool_calls", "function_calls", "refusal", *REASONING)
_NO_TEMPLATE = (
    "the model has no chat template for these messages. Use its instruct version, put a "
    "chat_template.jinja into its folder, or write rows of 'text', or 'prompt' and 'completion'"
)


class Encoder:
    """Encodes rows with one tokenizer.

    Attributes:
        tokenizer: That tokenizer, with ``date`` as its chat template's today.
    """

    def __init__(self, tokenizer: Any, config: Config, date: datetime.date) -> None:
        template = Template(tokenizer, date)
        self.tokenizer, self._train_on = template.tokenizer, config.train_on
        self._renderer = Renderer(template) if tokenizer.has_chat_template else None
        self._stops = template.stops
        self._tokenize = BatchTokenizer(tokenizer)

    def supervised(self, row: Row) -> Sequence[Rendered]:
        """Give the one sequence of a row to learn from."""
        if not isinstance(parsed := formats.parse(row), str):
            if parsed.messages[0]["role"] == "assistant" and self._train_on != "all":
                row.remarks.add("open with a reply, which has no prompt and is no target")
            _remark_on_empty_replies(parsed, row)
        return [self._render(parsed, self._train_on, row)]

    def pair(self, row: Row) -> Sequence[Rendered]:
        """Give the chosen and the rejected sequence."""
        return self._answers(pairs.parse(row), True, row)

    def labelled(self, row: Row) -> Sequence[Rendered]:
        """Give the one sequence of a row with a label, or both of a pair."""
        return self._answers(labels.parse(row), labels.labels_of(row)[0] > 0, row)

    def as_messages(self, row: Row) -> dict[str, Any]:
        """Give the row as mlx-lm's datasets take it, or raise if they would change its meaning."""
        chat, values, features = formats.parse(row), row.values, row.features
        self._render(chat, "all", row)
        row.adjustments -= {STOPPED, CLOSED}
        # mlx-lm picks the form by the keys alone, and sorts rows by how many they have.
        values = {key: x for key, x in values.items() if x is not None or key not in features}
        if isinstance(chat, str):
            return values
        cure = "Leave --mlx-lm-batches out"
        if not self._renderer:
            raise BadRow(_NO_TEMPLATE)
        if READY_MADE in row.adjustments:
            raise BadRow(f"the prompt has the chat template, and mlx-lm would add it again. {cure}")
        targets = chat.messages[-1 if self._train_on == "last" else 0 :]
        if any(message.get("weight") == 0 for message in targets):
            row.drop("weight", "mlx-lm trains on a message that is marked as no target", cure)
        given = self._turns_for_mlx_lm(row, chat)
        if given is None:
            return {features.chat: chat.messages, "tools": chat.tools}
        if len(chat.messages) > given:
            name = "system" if values.get("system") else "system_prompt"
            row.drop(name, f"mlx-lm leaves the column {name!r} out", cure)
        if formats.JOINED in row.adjustments:
            name = str(formats.input_key(row))
            row.drop(name, f"mlx-lm leaves the column {name!r} out", cure)
        is_parsed = isinstance(values.get("tools"), str) or (chat.tools and not values.get("tools"))
        return values | {"tools": chat.tools} if is_parsed else values

    def tokenize(self, rows: Sequence[Sequence[Rendered]]) -> Iterator[Sequence[Encoded]]:
        """Encode many rows at once. What two whole texts start with is their prompt."""
        encoded = self._tokenize([sequence for row in rows for sequence in row])
        for row in rows:
            sides = list(islice(encoded, len(row)))
            if len(sides) == 2 and (not has_reply(row[0]) or sides[0].tokens == sides[1].tokens):
                common = shared(sides[0].tokens, sides[1].tokens)
                for side in sides:
                    side.mask[:common] = bytes(common)
            yield sides

    def _answers(
        self, sides: Sequence[Chat | str], is_first_good: bool, row: Row
    ) -> Sequence[Rendered]:
        if is_first_good and not isinstance(sides[0], str):
            _remark_on_empty_replies(sides[0], row)
        train_on = "last" if self._train_on == "last" else "replies"
        return [self._render(side, train_on, row) for side in sides]

    @staticmethod
    def _turns_for_mlx_lm(row: Row, chat: Chat) -> int | None:
        """Count the turns that mlx-lm finds in the row, if it can read them as they are."""
        if chat.is_plain:
            return 2
        turns = row.values.get(row.features.chat)
        if formats.form_of(row) != (row.features.chat,) or not isinstance(turns, list):
            return None
        if not all("role" in turn for turn in turns):
            return None
        if [turn["role"] for turn in turns] == [m["role"] for m in chat.messages[-len(turns) :]]:
            return len(turns)
        row.adjustments.add("have a role in another spelling")
        return None

    def _render(self, parsed: Chat | str, train_on: str, row: Row) -> Rendered:
        rendered: Rendered
        if isinstance(parsed, str):
            rendered = Plain(self._ended_once(parsed, row))
        elif self._renderer:
            rendered = Templated(*self._renderer(parsed, train_on, row))
        elif parsed.is_plain:
            if parsed.tools:
                row.drop("tools", "only a chat template can write 'tools'", "Use a model with one")
            *prompts, completion = (message["content"] for message in parsed.messages)
            prompt = "\n\n".join(prompts)
            text = prompt + self._ended_once(completion, row)
            rendered = Plain(text, "" if train_on == "all" else prompt, True)
        else:
            raise BadRow(_NO_TEMPLATE)
        try:
            rendered.text.encode()  # The tokenizer would refuse a whole batch.
        except UnicodeEncodeError as error:
            fault = f"half of a character, {error.object[error.start]!r}"
            raise BadRow(f"the tokenizer cannot take {fault}. Remove it") from None
        return rendered

    def _ended_once(self, text: str, row: Row) -> str:
        """White space after a stop token would hide it, and the text would get another."""
        if text[-1:].isspace() and text.rstrip().endswith(self._stops):
            row.adjustments.add(CLOSED)
            return text.rstrip()
        return text


def _remark_on_empty_replies(chat: Chat, row: Row) -> None:
    for message in chat.messages:
        is_empty = not message["content"].strip() and not any(map(message.get, _SAID))
        if is_empty and message["role"] == "assistant" and message.get("weight") != 0:
            row.remarks.add("have an empty reply, which teaches the model to say nothing")


def has_reply(sequence: Rendered) -> bool:
    """Tell a conversation from plain text."""
    return isinstance(sequence, Templated) or sequence.has_reply
