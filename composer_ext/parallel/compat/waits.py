"""Composer's Trainer reads seven numbers from the device in a step, and waits for it each time."""

import datetime
from typing import Any

import torch
from composer import Trainer

from composer_ext.parallel import collectives


class TrainerWithFewWaits(Trainer):
    """It reads the size of a batch before its work is queued, and its losses together at the end."""

    def _use_closures(self) -> bool:
        """After a closure it reads the loss, before the optimizer's work is queued."""
        needs_none = all(getattr(optimizer, "needs_no_closure", False) for optimizer in self.state.optimizers)
        return not needs_none and super()._use_closures()

    def _train_batch(self, use_grad_scaling: bool) -> Any:
        """Given no losses, the Trainer leaves them to this."""
        losses = super()._train_batch(use_grad_scaling)
        totals = collectives.sum_over_ranks(torch.cat(list(losses.values())).cpu()).double() / collectives.world_size()
        self.state.total_loss_dict = dict(zip(losses, totals.tolist(), strict=True))
        self.logger.log_metrics(self.state.total_loss_dict)

    def _accumulate_time_across_ranks(
        self, num_samples: float, num_tokens: int, batch_time: datetime.timedelta
    ) -> tuple[int, int, datetime.timedelta]:
        own = [num_samples, num_tokens, batch_time.total_seconds() * (collectives.rank() == 0)]
        samples, tokens, seconds = collectives.sum_over_ranks(torch.tensor(own, dtype=torch.float64)).tolist()
        return round(samples), round(tokens), datetime.timedelta(seconds=seconds)
