"""A model that is tuned on chats must stop at the end of its answer."""

from collections.abc import Collection

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from composer_ext.tensors import pages

_ROWS_AT_ONCE = 4096
_SAMPLED_ROWS = 1024
_NEAR = 0.05  # Of a usual row's size.


def stop_at(model: PreTrainedModel, tokens: Collection[int]) -> None:
    """Add the tokens to those that end generation. A base model knows only the end of text."""
    if missing := sorted(set(tokens) - set(stops(model))):
        model.generation_config.eos_token_id = stops(model) + missing


def stops(model: PreTrainedModel) -> list[int]:
    known = model.generation_config.eos_token_id
    return [] if known is None else [known] if isinstance(known, int) else list(known)


def unlearned_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, closers: Collection[int]) -> list[int]:
    """Return the chat's own tokens if the model never learned to close an answer. Adapters alone cannot teach that."""
    head = model.get_output_embeddings().weight.detach()
    known = {tokenizer.eos_token_id, *stops(model)}
    if all(closer in known and not _is_untrained(head, closer) for closer in closers):
        return []
    added = tokenizer.added_tokens_decoder.items()
    return sorted({*closers, *(id_ for id_, token in added if token.content in str(tokenizer.chat_template))})


def _is_untrained(head: Tensor, token: int) -> bool:
    """The rows of tokens that were never a label stay near zero, or else all get the same updates and end up alike."""
    row = head[token].float()
    near = _NEAR * head[:: max(1, len(head) // _SAMPLED_ROWS)].float().norm(dim=1).median()
    distances = torch.cat([(rows.float() - row).norm(dim=1) for rows in head.split(_ROWS_AT_ONCE)])
    pages.release(head)
    return bool(row.norm() < near or (distances < near).sum() > 1)
