"""Supervised fine-tuning.

The steps are those of continued pretraining. The difference is `reads_examples` in the table, with which the data is
read as conversations and only their answers are labelled.
"""

from composer_ext.training.next_token import train_and_export
from composer_ext.training.run import Run


def train(run: Run) -> None:
    train_and_export(run, run.config.source, row_before="start", row_after="trained")
