"""Make a tokenizer's files mean the same to transformers 4 and 5."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.models.auto.tokenization_auto import get_tokenizer_config
from transformers.utils import cached_file

from composer_ext import stack
from composer_ext.stack.configs import any_hidden_size

_SETTINGS = "tokenizer_config.json"
BY_ITS_FILE = "PreTrainedTokenizerFast"  # The class with which both versions go by tokenizer.json alone.
_CHANGING_RULES = ("add_prefix_space", "legacy", "from_slow")
# Converters and other loaders read these, and transformers may not write them again.
VOCABULARIES = (
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tiktoken.model", "qwen.tiktoken", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "added_tokens.json"),
)
_OF_PROCESSORS = tuple(f"{kind}_config.json" for kind in ("processor", "preprocessor", "video_preprocessor"))
_TEMPLATE, _OLD_TEMPLATE, _SPECIAL_TOKENS = "chat_template.jinja", "chat_template.json", "special_tokens_map.json"
_MODEL_INPUTS = ["input_ids", "attention_mask"]  # Version 4's default adds token_type_ids, which causal models refuse.


def load(name: str, **options: Any) -> PreTrainedTokenizerBase:
    """Return a tokenizer that goes by the rules in its tokenizer.json. `options` are those of `from_pretrained`.

    Each version has classes that put rules of their own in their place. The stacks would then make other tokens.
    """
    settings = get_tokenizer_config(name, revision=options.get("revision"))
    is_plain = "auto_map" not in settings
    if stack.IS_CURRENT:
        if is_plain and settings.get("tokenizer_class") in (BY_ITS_FILE, "TokenizersBackend"):
            return PreTrainedTokenizerFast.from_pretrained(name, **options)
        with any_hidden_size():  # It reads the model's config too.
            tokenizer = AutoTokenizer.from_pretrained(name, **options)
        if is_plain and tokenizer.is_fast and options.keys().isdisjoint(_CHANGING_RULES):
            _restore_rules(tokenizer, name, options.get("revision"))
        return tokenizer
    if is_plain and settings.get("backend") == "tokenizers":  # Version 5 wrote it.
        respelt = {"extra_special_tokens": {}, "model_input_names": _MODEL_INPUTS, **_special_token_keys(settings)}
        return PreTrainedTokenizerFast.from_pretrained(name, **{**respelt, **options})
    return AutoTokenizer.from_pretrained(name, **options)


def _restore_rules(tokenizer: Any, name: str, revision: str | None) -> None:
    try:
        stored = Tokenizer.from_file(cached_file(name, "tokenizer.json", revision=revision))
    except OSError:  # It has no such file.
        return
    for rule in ("normalizer", "pre_tokenizer", "decoder"):
        setattr(tokenizer.backend_tokenizer, rule, getattr(stored, rule))


def other_files(name: str, revision: str | None, tokenizer: PreTrainedTokenizerBase) -> dict[str, bytes]:
    """Return those that `name` has beside tokenizer.json. What `tokenizer.kwargs` outdates is made anew."""
    found = _read(name, revision, (*VOCABULARIES, _TEMPLATE, _OLD_TEMPLATE, _SPECIAL_TOKENS))
    template = tokenizer.chat_template if isinstance(tokenizer.chat_template, str) else None
    if found.pop(_TEMPLATE, None) and template:
        found[_TEMPLATE] = template.encode()
    if _OLD_TEMPLATE in found:
        template = template or json.loads(found[_OLD_TEMPLATE])["chat_template"]
        tokenizer.chat_template = tokenizer.chat_template or template  # A processor may have the only one.
        if json.loads(found[_OLD_TEMPLATE]).get("chat_template") != template:
            found[_OLD_TEMPLATE] = json.dumps({"chat_template": template}).encode()
    stored = json.loads(found.get(_SPECIAL_TOKENS, "{}"))
    texts = {key: token["content"] if isinstance(token, dict) else token for key, token in stored.items()}
    current = {key: str(token) for key, token in tokenizer.special_tokens_map.items() if key.endswith("_token")}
    if changed := {key: token for key, token in current.items() if texts.get(key, token) != token}:
        found[_SPECIAL_TOKENS] = json.dumps({**stored, **changed}, indent=2).encode()
    return found


def processor_files(name: str, revision: str | None) -> dict[str, bytes]:
    return _read(name, revision, _OF_PROCESSORS)


def _read(name: str, revision: str | None, files: Iterable[str]) -> dict[str, bytes]:
    found = {}
    for file in files:
        with suppress(OSError):  # It has no such file.
            found[file] = Path(cached_file(name, file, revision=revision)).read_bytes()
    return found


def save(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Write files with no subfolder, from which both versions make the same tokens."""
    tokenizer.save_pretrained(folder, **({"save_jinja_files": False} if stack.IS_CURRENT else {}))
    _respell(folder, model_input_names=list(tokenizer.model_input_names), padding_side=tokenizer.padding_side)
    for name, contents in getattr(tokenizer, "other_files", {}).items():
        if not (folder / name).exists():
            (folder / name).write_bytes(contents)


def respell_if_from_version_5(folder: Path) -> None:
    """For files that `save` did not write, such as those in a checkpoint of someone's own Trainer."""
    if (folder / _SETTINGS).exists() and "backend" in json.loads((folder / _SETTINGS).read_bytes()):
        _respell(folder)


def _respell(folder: Path, **class_defaults: Any) -> None:
    settings = json.loads((folder / _SETTINGS).read_bytes())
    settings.pop("backend", None)
    settings = {"model_input_names": _MODEL_INPUTS, **class_defaults, **settings, **_special_token_keys(settings)}
    if not isinstance(settings.get("extra_special_tokens", {}), dict):
        del settings["extra_special_tokens"]
    if (folder / "tokenizer.json").exists() and "auto_map" not in settings:
        settings["tokenizer_class"] = BY_ITS_FILE
    (folder / _SETTINGS).write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _special_token_keys(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Version 5's list of `extra_special_tokens` is version 4's `additional_special_tokens`."""
    extra = settings.get("extra_special_tokens")
    return {"additional_special_tokens": extra} if isinstance(extra, list) else {}
