"""A tokenizer as llama.cpp reads it, with its chat template and stop tokens.

GGUF holds no rules for splitting text, only the name of some that are built into llama.cpp. So the
rules of the tokenizer that the run was trained with must be among those below.
"""

import json
import re
from typing import Any

from gguf import GGUFWriter, TokenType

from ...events import warn
from .families import unverified

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
_SIGNS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"

BYTE_LEVEL = {
    "gpt-2": ("ByteLevel words",),
    "smollm": ("Digits", "ByteLevel words"),
    "llama-bpe": (
        rf"{_WORDS}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}",
        "ByteLevel",
        "whole words",
    ),
    "qwen2": (rf"{_WORDS}|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}", "ByteLevel"),
    "tekken": (rf"{_CASED_WORDS}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}", "ByteLevel", "whole words"),
}
"""The steps of each byte-level BPE, as :func:`_steps` words them, by its name in llama.cpp."""

_SENTENCEPIECE = {("spaces",), ("spaces", "spaces"), ("Prepend", "spaces"), ("spaces", " ")}
_BYTE = re.compile("<0x[0-9A-F]{2}>")


def add_tokenizer(writer: GGUFWriter, tokenizer: Any, size: int) -> None:
    """Write mlx-lm's ``tokenizer``, with a token for each of the embedding's ``size`` rows."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise unverified("a tokenizer without a tokenizer.json")
    rules = json.loads(tokenizer.backend_tokenizer.to_str())
    model, steps = rules["model"], _steps(rules)
    name = next((name for name, known in BYTE_LEVEL.items() if known == steps), None)
    is_sentencepiece = steps in _SENTENCEPIECE and model.get("byte_fallback")
    if model["type"] != "BPE" or not (name or is_sentencepiece):
        raise unverified(f"a {model['type']} tokenizer with the steps {list(steps)}")
    tokens, kinds = _vocabulary(rules, size, bool(is_sentencepiece))
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_tokenizer_model("gpt2" if name else "llama")
    writer.add_tokenizer_pre(name or "default")
    if name:
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    else:
        # llama.cpp merges the pair whose result scores best, which is to be the earliest merge.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
        writer.add_token_scores([-float(ranks.get(t, len(model["merges"]))) for t in tokens])
        writer.add_add_space_prefix(_adds_a_space(tokenizer))
    _add_special_tokens(writer, tokenizer, size)
    if isinstance(template := tokenizer.chat_template, dict):
        template = [{"name": name, "template": text} for name, text in template.items()]
    if template:
        writer.add_chat_template(template)


def _steps(rules: dict[str, Any]) -> tuple[str, ...]:
    """Word all that is done to a text before pairs are merged."""
    parts = []
    for stage in ("normalizer", "pre_tokenizer"):
        if rule := rules[stage]:
            parts += rule.get("normalizers", rule.get("pretokenizers", [rule]))
    # llama.cpp does not normalize, and text is nearly always in NFC already.
    steps = [_step(part) for part in parts if part["type"] != "NFC"]
    return (*steps, *["whole words"] * bool(rules["model"].get("ignore_merges")))


def _step(rule: dict[str, Any]) -> str:
    match rule:
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": splits}:
            return "ByteLevel words" if splits else "ByteLevel"
        case {"type": "Digits", "individual_digits": True} | {"type": "Prepend", "prepend": "▁"}:
            return str(rule["type"])
        case {
            "type": "Split",
            "pattern": {"Regex": regex},
            "behavior": "Isolated",
            "invert": False,
        }:
            return str(regex)
        case {"type": "Split", "pattern": {"String": " "}}:  # Gemma's, once no space is left.
            return " "
        case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
            return "spaces"
        case {"type": "Metaspace", "replacement": "▁", "split": False}:
            return "spaces"
    return json.dumps(rule)[:200]


def _vocabulary(
    rules: dict[str, Any], size: int, is_sentencepiece: bool
) -> tuple[list[str], list[TokenType]]:
    entries = {index: (f"[PAD{index}]", TokenType.UNUSED) for index in range(size)}
    for text, index in rules["model"]["vocab"].items():
        is_byte = is_sentencepiece and _BYTE.fullmatch(text)
        entries[index] = text, TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in rules["added_tokens"]:
        text = added["content"]
        if added["special"]:
            entries[added["id"]] = text, TokenType.CONTROL
        elif not (is_sentencepiece and "▁" in text):  # llama.cpp would print the sign, not spaces.
            entries[added["id"]] = text, TokenType.USER_DEFINED
    return [entries[i][0] for i in range(size)], [entries[i][1] for i in range(size)]


def _adds_a_space(tokenizer: Any) -> bool:
    """llama.cpp adds one both at the start and after special tokens, or never. Chats decide."""
    before = tokenizer.eos_token if tokenizer.chat_template else ""
    return "▁" in "".join(tokenizer.tokenize(f"{before or ''}a"))


def _adds_bos(tokenizer: Any) -> bool:
    """llama.cpp would add it to chats too, which were trained as their template has them."""
    texts = [tokenizer.encode("a")]
    if tokenizer.chat_template:
        texts.append(tokenizer.apply_chat_template([{"role": "user", "content": "a"}]))
    return all(tokens[0] == tokenizer.bos_token_id for tokens in texts)


def _add_special_tokens(writer: GGUFWriter, tokenizer: Any, size: int) -> None:
    for kind in ("bos", "unk", "pad"):
        if (index := getattr(tokenizer, f"{kind}_token_id")) is not None and index < size:
            getattr(writer, f"add_{kind}_token_id")(index)
    writer.add_add_bos_token(_adds_bos(tokenizer))
    known = {index for index in tokenizer.eos_token_ids if index is not None and index < size}
    stops = sorted(known, key=lambda index: (index != tokenizer.eos_token_id, index))
    writer.add_array("tokenizer.ggml.eos_token_ids", stops)  # Ollama's own list.
    places = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    for add, index in zip(places, stops, strict=False):
        add(index)
    if others := tokenizer.convert_ids_to_tokens(stops[len(places) :]):
        warn(f"GGUF has room for three stop tokens. Give llama.cpp the others yourself: {others}.")
