"""The term with which a mixture of experts learns to use its experts evenly (Fedus et al., arXiv 2101.03961).

Shapes: N tokens, S sequences, E experts.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


def coefficient(config: Any) -> float:
    """Return the term's weight. As in transformers, a config turns it on with `output_router_logits`."""
    if not getattr(config, "output_router_logits", False):
        return 0.0
    return float(getattr(config, "router_aux_loss_coef", getattr(config, "aux_loss_coef", 0)))


def experts_per_token(config: Any) -> int:
    return int(config.ffn_config.moe_top_k if config.model_type == "dbrx" else config.num_experts_per_tok)


def without_stock_term(config: Any) -> dict[str, bool]:
    """Return the argument that keeps a model from computing its own term, which fails on the mask of a packed row."""
    return {"output_router_logits": False} if getattr(config, "output_router_logits", False) else {}


@contextmanager
def recording_routers(model: Any) -> Iterator[list[Tensor | None]]:
    """Yield a list that holds each layer's router logits from the latest forward pass."""
    found: list[Tensor | None] = []

    def ask(_: Any, inputs: Any, options: dict[str, Any]) -> Any:
        return inputs, {**options, "output_router_logits": True}

    def take(_: Any, __: Any, output: Any) -> None:
        found[:], output.router_logits = output.router_logits, None

    with (
        model.base_model.register_forward_pre_hook(ask, with_kwargs=True),
        model.base_model.register_forward_hook(take),
    ):
        yield found


def imbalance(router_logits: Sequence[Tensor | None], top_k: int, members: Tensor) -> Tensor:
    """Return transformers' `aux_loss` for each sequence alone. `members` is [S, N], and marks each one's tokens.

    Taken over a whole microbatch, as there, the term would change with its size and with the number of ranks.
    """
    layers = [logits.flatten(0, -2).float().softmax(-1) for logits in router_logits if logits is not None]  # [N, E]
    chosen = [torch.zeros_like(layer).scatter_(1, layer.topk(top_k).indices, 1.0) for layer in layers]
    with torch.autocast(members.device.type, enabled=False):
        shares = members.float() / members.sum(1, keepdim=True).clamp_min(1)
        load = shares @ torch.stack(chosen).mean(0)  # [S, E]
        probability = shares @ torch.stack(layers).mean(0)
    return load.shape[1] * (load * probability).sum(1)
