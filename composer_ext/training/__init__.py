"""From a checked job to a Trainer, and all that the recipes share: hardware, models, data, the record, the folder."""
