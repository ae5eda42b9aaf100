"""Tell a run's folder from a folder of data. People keep their runs beside their data, and a run writes JSON too."""

from collections.abc import Collection


def is_run_folder(names: Collection[str]) -> bool:
    """`names` are those of the files in it. A run writes its lease first and its summary second."""
    has_summary = "summary.json" in names or ".summary.json.copy" in names
    return has_summary and any(name in names for name in (".lease", ".lock", "metrics.jsonl"))
