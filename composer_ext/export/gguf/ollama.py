"""The Modelfile with which Ollama takes a GGUF file."""

from collections.abc import Sequence
from typing import Any

from composer_ext.export.gguf.tokenizer import adds_bos

_MARK = "\ue000"  # For private use, so no template holds it.


def modelfile(file_name: str, tokenizer: Any, stops: Sequence[int]) -> str:
    path = f'"./{file_name}"' if " " in file_name else f"./{file_name}"
    lines = [f"FROM {path}"]
    if template := _go_template(tokenizer):
        lines.append(f'TEMPLATE """{template}"""')
    texts = tokenizer.convert_ids_to_tokens(list(dict.fromkeys([tokenizer.eos_token_id, *stops])))
    return "\n".join([*lines, *(f'PARAMETER stop "{text}"' for text in texts if '"' not in text)]) + "\n"


def _go_template(tokenizer: Any) -> str | None:
    """Ollama would swap a chat template for a similar one of its own, and its older releases run no Jinja.

    So one that only puts fixed text around each turn is written out. Any other is left to the file's own.
    """
    if not isinstance(tokenizer.chat_template, str) or "tools" in tokenizer.chat_template:
        return None

    def around(*roles: str) -> list[str]:
        turns = [{"role": role, "content": _MARK} for role in roles]
        text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        return text.removeprefix(tokenizer.bos_token if adds_bos(tokenizer) else "").split(_MARK)

    try:
        opening, after_system, after_user, after_answer, last = around("system", "user", "assistant", "user")
        plain_opening, only = around("user")
    except Exception:  # A template can raise anything, or leave a turn out.
        return None
    texts = (opening, after_system, after_user, after_answer, plain_opening)
    if not last == only == after_user or any("{{" in text or '"' in text for text in texts):
        return None
    return (
        "{{ if .System }}" + opening + "{{ .System }}" + after_system + "{{ else }}" + plain_opening + "{{ end }}"
        '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}' + after_user
        + '{{ else if eq .Role "assistant" }}{{ .Content }}' + after_answer + "{{ end }}{{ end }}"
    )  # fmt: skip
