"""Continued pretraining: next-token loss on plain text, and on the answers of chats."""

from composer_ext.training.next_token import train_and_export
from composer_ext.training.run import Run


def train(run: Run) -> None:
    train_and_export(run, run.config.source, row_before="start", row_after="trained")
