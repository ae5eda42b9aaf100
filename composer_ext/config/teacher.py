"""Check that a teacher reads the same tokens as the model. Their tables may be padded to different sizes."""

import logging
from collections.abc import Mapping
from typing import Any

from composer_ext.config.schema import Config
from composer_ext.errors import ConfigError

log = logging.getLogger(__name__)

_CURE = "Choose a teacher with the same tokenizer."


def check_teacher(
    config: Config, model: Mapping[str, Any], teacher: Mapping[str, Any], commits: Mapping[str, str]
) -> list[int]:
    """Return the special tokens that the teacher knows otherwise. `model` and `teacher` are their configs' contents."""
    if config.hidden_weight and teacher.get("hidden_size") != model.get("hidden_size"):
        raise ConfigError(
            "distill.hidden_weight: this teacher has another hidden size, so its hidden states cannot be matched.\n"
            "Set distill.hidden_weight=0."
        )
    ours = _tokenizer(config, config.tokenizer.name or config.source, commits, config.tokenizer.kwargs)
    theirs = _tokenizer(config, str(config.teacher), commits, {})
    table = teacher.get("vocab_size")
    different = []
    if ours is not None and theirs is not None:
        different = _compare(ours, theirs)
        if table and len(ours) > table:
            raise ConfigError(f"distill.teacher: it embeds {table} tokens, but the tokenizer has {len(ours)}.\n{_CURE}")
    elif table != model.get("vocab_size"):
        raise ConfigError(
            f"distill.teacher: its vocabulary has {table} entries and the model's {model.get('vocab_size')}, and "
            f"there are not two tokenizers to compare.\n{_CURE} Keep its tokenizer's files with it."
        )
    return different


def _tokenizer(config: Config, name: str, commits: Mapping[str, str], options: Mapping[str, Any]) -> Any:
    """Return None for a folder that has only weights."""
    from composer_ext.stack import tokenizers

    revision = commits.get(config.hub_request(name))
    try:
        tokenizer = tokenizers.load(
            name, **{"trust_remote_code": config.model.trust_remote_code, "revision": revision, **options}
        )
    except Exception:  # Missing files surface as anything from OSError to TypeError.
        return None
    # Given no files, transformers 5 makes a tokenizer of special tokens alone.
    return tokenizer if len(tokenizer) > len(tokenizer.added_tokens_decoder) else None


def _compare(ours: Any, theirs: Any) -> list[int]:
    our_tokens, their_tokens = ({id_: token for token, id_ in each.get_vocab().items()} for each in (ours, theirs))
    different = [id_ for id_, token in sorted(our_tokens.items()) if their_tokens.get(id_) != token]
    if not different:
        return []
    # A family's chat models add tokens, or rename reserved ones.
    added_to_ours, added_to_theirs = ours.added_tokens_decoder, theirs.added_tokens_decoder
    ordinary = [
        id_ for id_ in different if id_ not in added_to_ours or (id_ in their_tokens and id_ not in added_to_theirs)
    ]
    id_ = (ordinary or different)[0]
    example = f"id {id_} is {our_tokens[id_]!r} to the model, and {their_tokens.get(id_)!r} to the teacher"
    if ordinary:
        raise ConfigError(f"distill.teacher: it has another tokenizer: {example}.\n{_CURE}")
    log.info("distill.teacher: %d special tokens differ, and are learned from the data: %s.", len(different), example)
    return different
