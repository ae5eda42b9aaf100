"""One optimizer step on SmolLM2-135M in fp32: its time and the size of its state, beside three peers."""

import copy

import torch
from composer.optim import DecoupledAdamW
from torch.utils._pytree import tree_leaves

from benchmarks.common import SMOL, median_seconds, show
from composer_ext import AdamMini
from composer_ext.models import hub

OPTIMIZERS = {
    "AdamMini": AdamMini,
    "torch AdamW, fused": lambda model, **options: torch.optim.AdamW(model.parameters(), fused=True, **options),
}


def compare(source, builders, decay):
    optimizers = {}
    for name, build in builders.items():
        model = copy.deepcopy(source)
        for weight in model.parameters():
            weight.grad = torch.randn_like(weight)
        optimizers[name] = build(model, lr=1e-4, weight_decay=decay)
    seconds = median_seconds({name: optimizer.step for name, optimizer in optimizers.items()}, rounds=15)
    sizes = {
        name: sum(leaf.nbytes for leaf in tree_leaves(optimizer.state_dict()) if isinstance(leaf, torch.Tensor))
        for name, optimizer in optimizers.items()
    }
    show(
        [f"weight decay {decay}", "ms", "times ours", "state, % of AdamW's"],
        *(
            [name, 1000 * time, time / seconds["AdamMini"], 100 * sizes[name] / sizes["torch AdamW, fused"]]
            for name, time in seconds.items()
        ),
    )


def main():
    from adam_mini import Adam_mini

    peers = {
        "adam-mini 1.1.1": lambda model, **options: Adam_mini(
            model.named_parameters(), dim=576, n_heads=9, n_kv_heads=3, verbose=False, **options
        ),
        "DecoupledAdamW": lambda model, **options: DecoupledAdamW(model.parameters(), **options),
    }
    for decay in (1e-4, 0.0):
        compare(hub.load_model(SMOL).float(), {**OPTIMIZERS, **peers}, decay)


if __name__ == "__main__":
    main()
