"""A few trainable rows of the embedding and the output layer, for tokens that LoRA's frozen model never learned.

They are held as changes to the frozen rows. `peft`'s own would copy the whole table in every forward pass.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from composer_ext.tensors.streaming import LazyTensor

NAME = "token_rows"
SETTING = "trainable_token_indices"  # In adapter_config.json: the tokens, by the path of each table.


class _Changes(nn.Module):
    def __init__(self, tokens: int, table: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(tokens, table.shape[1], dtype=table.dtype, device=table.device))

    def forward(self, inputs: Tensor, as_head: bool) -> Tensor:
        return F.linear(inputs, self.weight) if as_head else inputs.to(self.weight.dtype) @ self.weight


class TokenRows(nn.Module):
    """`tables` has the changes to the embedding, and then those to the output layer unless that is tied."""

    ids: Tensor

    def __init__(self, model: Any, tokens: Sequence[int]) -> None:
        super().__init__()
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        tables = [embedding] if head.weight is embedding.weight else [embedding, head]
        paths = {module: path for path, module in model.named_modules()}
        self.setting = {paths[table]: list(tokens) for table in tables}
        self.tables = nn.ModuleList(_Changes(len(tokens), table.weight) for table in tables)
        self.register_buffer("ids", torch.tensor(tokens, device=embedding.weight.device), persistent=False)
        embedding.register_forward_hook(self._add_to_embeddings)
        head.register_forward_hook(self._add_to_logits)

    def logits(self, hidden: Tensor) -> Tensor:
        """Return what the changes add to the outputs of the tokens in `ids`."""
        return self.tables[-1](hidden, as_head=True)

    def _add_to_embeddings(self, table: Any, inputs: tuple[Tensor], rows: Tensor) -> Tensor:
        changes = self.tables[0](inputs[0].to(rows.device)[..., None] == self.ids, as_head=False)
        return rows + (changes * getattr(table, "embed_scale", 1)).to(rows.dtype)

    def _add_to_logits(self, head: Any, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
        if "forward" in vars(head):  # `memory/head.py` has put the loss in its place, which adds them itself.
            return logits
        return logits.index_add(-1, self.ids, self.logits(inputs[0]).to(logits.dtype))


def of(model: Any) -> TokenRows | None:
    return getattr(model, NAME, None)


def merged_tables(weights: Mapping[str, LazyTensor], settings: Mapping[str, Any]) -> dict[str, LazyTensor]:
    """Return the tables with their trained rows, by their weights' names."""

    def merged(table: LazyTensor, changes: LazyTensor, tokens: list[int]) -> LazyTensor:
        def produce() -> Tensor:
            result = table.produce().view(table.shape).clone()
            result[tokens] += changes.produce().view(changes.shape).to(result.dtype)
            return result

        return table._replace(produce=produce)

    return {
        f"{path}.weight": merged(weights[f"{path}.weight"], weights[f"{NAME}.tables.{number}.weight"], tokens)
        for number, (path, tokens) in enumerate((settings.get(SETTING) or {}).items())
    }


def adapter_weights(weights: Mapping[str, LazyTensor], settings: Mapping[str, Any]) -> dict[str, LazyTensor]:
    """`peft` stores the trained rows themselves."""
    tables = merged_tables(weights, settings)
    return {
        f"{path}.token_adapter.trainable_tokens_delta": LazyTensor.of(tables[f"{path}.weight"].produce()[tokens])
        for path, tokens in (settings.get(SETTING) or {}).items()
    }
