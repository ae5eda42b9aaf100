"""Round a weight one column at a time, and have the others make up for each error (Frantar et al., arXiv 2210.17323).

The columns with the largest inputs go first, and the blocks stay contiguous. This form needs no inverse, only one
Cholesky factor (Chee et al., arXiv 2307.13304). Shapes: R rows, C columns.
"""

import torch
from torch import Tensor

from composer_ext.tensors.grids import Grid, Rounded

DAMPING = 0.05  # Of each input's own energy.
_COLUMNS, _FEW_COLUMNS = 128, 16  # Errors are passed on by one product for each run of so many.
AT_ONCE = 1 << 26  # Elements.


class Inputs:
    """What a projection's inputs were, as their Gram matrix. That is overwritten."""

    def __init__(self, gram: Tensor, damping: float = DAMPING) -> None:
        energy = gram.diagonal().clone()
        energy += 0.01 * energy.median() + 1e-6 * energy.mean() + 1e-20
        self.order = energy.argsort(stable=True)
        self.sizes = energy.sqrt()[self.order]
        gram.copy_(gram[self.order]).copy_(gram[:, self.order]).div_(self.sizes).div_(self.sizes[:, None])
        gram.diagonal().fill_(1)
        while True:  # Products in 16 bits can leave it short of positive.
            gram.diagonal().add_(damping)
            self.factor, failed = torch.linalg.cholesky_ex(gram)
            if not failed or damping > 10:
                break
            damping *= 3
        self.factor *= self.sizes[:, None]

    def correction(self, cross: Tensor) -> Tensor:
        """Return the change of a weight, [R, C], that best fits errors whose product with the inputs is `cross`."""
        return torch.cholesky_solve(cross[self.order], self.factor)[self.order.argsort()].T

    def round(self, weight: Tensor, grid: Grid) -> Rounded:
        parts = [self._round(part.float(), grid) for part in weight.split(max(1, AT_ONCE // weight.shape[1]))]
        return Rounded(*(torch.cat(column) for column in zip(*parts, strict=True)))

    def _round(self, weight: Tensor, grid: Grid) -> Rounded:
        order, pivots = self.order, self.factor.diagonal()
        costs = pivots.square()[order.argsort()]  # Of an error that the columns still to come do their best to undo.
        scales = grid.scales(weight, costs / costs.mean())
        by_block, blocks = scales.T.float().contiguous(), (order // (len(order) // scales.shape[1])).tolist()
        errors = weight.T[order]  # [C, R]. Each row holds its weights until it is rounded.
        codes = torch.empty_like(errors, dtype=grid.code_dtype)

        def round_run(start: int, stop: int, wanted: Tensor, length: int) -> None:
            """`wanted` has columns `start:stop`, with what the errors of all later columns add."""
            for first in reversed(range(start, stop, length)):
                last = min(first + length, stop)
                passed_on = self.factor[last:stop, first:last].T @ errors[last:stop]
                own = wanted[first - start : last - start].addcdiv(passed_on, pivots[first:last, None])
                if length > 1:
                    round_run(first, last, own, _FEW_COLUMNS if length > _FEW_COLUMNS else 1)
                else:
                    scale = by_block[blocks[first]]
                    codes[first] = nearest = grid.nearest(own[0].div_(scale))
                    errors[first].addcmul_(nearest, scale, value=-1)

        round_run(0, len(order), errors, _COLUMNS)
        return Rounded(codes[order.argsort()].T.contiguous(), scales)
