"""Chat templates with the habits of well-known ones, and tokenizers that hold them."""

import json
import shutil

from scripts import ROOT

_CALLS = """{% for c in m.tool_calls or [] %}<call>{{ c.function.name }} \
{{ c.function.arguments | tojson }}</call>{% endfor %}"""
_TOOLS = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"

TEMPLATES = {
    # A default system prompt, and no tools.
    "SmolLM2": """{% if messages[0].role != 'system' %}<|im_start|>system
Be kind.<|im_end|>
{% endif %}{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}""",
    # A BOS token, trimmed content, and an end of turn that is not the EOS token.
    "Llama 3": """<s>{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}\
<head>{{ m.role }}</head>{{ '\\n\\n' }}{{ (m.content | tojson) if m.role == 'tool' \
else (m.content | trim) }}"""
    + _CALLS
    + """<eot>{% endfor %}{% if add_generation_prompt %}<head>assistant</head>{{ '\\n\\n' }}\
{% endif %}""",
    # Reasoning is stripped before the last question, and an empty one is added after it.
    "Qwen3": _TOOLS
    + """{% set ns = namespace(asked=0) %}{% for m in messages %}\
{% if m.role == 'user' and not m.content.endswith('</result>') %}{% set ns.asked = loop.index %}\
{% endif %}{% endfor %}{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.role == 'assistant' %}{% set parts = m.content.split('</think>') %}\
{% if loop.index > ns.asked and (loop.last or parts[1:]) %}<think>
{{ parts[0].replace('<think>', '') | trim if parts[1:] else '' }}
</think>{{ '\\n\\n' }}{% endif %}{{ parts[-1].lstrip() }}{% else %}{{ m.content }}{% endif %}"""
    + _CALLS
    + """<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}""",
    # The generation prompt opens a reasoning that no rendered turn has, and arguments are strings.
    "R1": """{% for m in messages %}<head>{{ m.role }}</head>\
{{ m.content.split('</think>')[-1].lstrip() }}{% for c in m.tool_calls or [] %}\
{{ '<call>' + c.function.name + ' ' + c.function.arguments }}</call>{% endfor %}\
{% if m.role == 'assistant' %}<|im_end|>{% endif %}{% endfor %}\
{% if add_generation_prompt %}<head>assistant</head><think>{{ '\\n' }}{% endif %}""",
    # The system prompt joins the first question, and the assistant has another name.
    "Gemma": """<s>{% set rest = messages[1:] if messages[0].role == 'system' else messages %}\
{% for m in rest %}<head>{{ 'model' if m.role == 'assistant' else 'user' }}
{% if loop.first and rest != messages %}{{ messages[0].content + '\\n\\n' }}{% endif %}\
{{ m.content | trim }}<eot>
{% endfor %}{% if add_generation_prompt %}<head>model
{% endif %}""",
    # The system prompt moves to the last question, and there is no generation prompt.
    "Mistral": """<s>{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}\
{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]\
{% if m is sameas last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}\
{{ m.content }}[/INST]{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}""",
    # No special token, and a header whose space merges with the reply's first word.
    "plain": """{% for m in messages %}{{ m.role }}: {{ m.content + '\\n\\n' }}{% endfor %}\
{% if add_generation_prompt %}assistant: {% endif %}""",
    # No turn is closed: generation stops at the next header. Only the last reply keeps reasoning.
    "GLM": """{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}\
<|{{ 'observation' if m.role == 'tool' else m.role }}|>
{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}\
{{ m.content | trim }}"""
    + _CALLS
    + """{% endfor %}{% if add_generation_prompt %}<|assistant|>
{% endif %}""",
}
SPECIAL = ["<s>", "<head>", "</head>", "<eot>", "<think>", "</think>", "<|endoftext|>"]
SPECIAL += ["<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
_STOPS = {"Llama 3": ["<eot>"], "Gemma": ["<eot>"], "GLM": ["<|user|>", "<|observation|>"]}


def tokenizer_with(name, folder=ROOT / "tests/stored/tiny-model", is_base=False):
    """Take a template by its name or source. A base model stops only at the end of a text."""
    from mlx_lm.utils import load_tokenizer

    tokenizer = load_tokenizer(folder, {"chat_template": TEMPLATES.get(name, name)})
    tokenizer.has_chat_template = name is not None
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    if is_base:
        tokenizer.eos_token = "<|endoftext|>"
    stops = [tokenizer.eos_token, *([] if is_base else _STOPS.get(name, []))]
    tokenizer.eos_token_ids = tokenizer.convert_tokens_to_ids(stops)
    return tokenizer


def model_with(name, folder):
    """Copy a model's folder to the working one, with another template or with none."""
    shutil.copytree(folder, "other", dirs_exist_ok=True)
    with open("other/tokenizer_config.json", "r+") as file:
        config = json.load(file) | {"chat_template": TEMPLATES.get(name)}
        file.seek(0)
        file.truncate()
        json.dump(config, file)
    return "other"


def chat(*turns):
    """Make messages of pairs of a role and content."""
    return [{"role": role, "content": content} for role, content in turns]
