"""A model that is tuned on chats must stop at the end of its answer."""

import logging
from collections.abc import Collection

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from composer_ext.data.tokenizing import templating
from composer_ext.tensors import pages

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 4096
_SAMPLED_ROWS = 1024
_NEAR = 0.05  # Of a usual row's size.


def stop_at(model: PreTrainedModel, tokens: Collection[int]) -> None:
    """Add the tokens to those that end generation. A base model knows only the end of text."""
    known = model.generation_config.eos_token_id
    known = [] if known is None else [known] if isinstance(known, int) else list(known)
    if missing := sorted(set(tokens) - set(known)):
        model.generation_config.eos_token_id = known + missing


def warn_if_lora_cannot_stop(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    token = templating.closing_token(tokenizer)
    if _is_untrained(model.get_output_embeddings().weight.detach(), token):
        log.warning(
            "model.peft_config: answers end in %s, which this model never learned, and LoRA leaves the output layer "
            "frozen. The result may never stop. Start from the family's chat model, or set model.peft_config=null.",
            tokenizer.convert_ids_to_tokens(token),
        )


def _is_untrained(head: Tensor, token: int) -> bool:
    """The rows of tokens that were never a label stay near zero, or else all get the same updates and end up alike."""
    row = head[token].float()
    near = _NEAR * head[:: max(1, len(head) // _SAMPLED_ROWS)].float().norm(dim=1).median()
    distances = torch.cat([(rows.float() - row).norm(dim=1) for rows in head.split(_ROWS_AT_ONCE)])
    pages.release(head)
    return bool(row.norm() < near or (distances < near).sum() > 1)
