"""The state of a `save_folder`: its record, its models, and whether a job may go on there."""
