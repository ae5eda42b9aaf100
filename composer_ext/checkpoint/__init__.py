"""Crash-safe checkpoints in three formats, each loadable under any sharding."""
