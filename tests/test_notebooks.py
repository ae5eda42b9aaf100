"""Each notebook runs in a real kernel, on a tiny model."""

import os
from pathlib import Path
from unittest.mock import patch

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.llama_cpp import needs_llama_cpp
from tests.support.models import save_model, write_records
from tests.support.recipes import tiny

pytestmark = pytest.mark.slow

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
# The recipe that each runs, and what its cells must print.
EXPECTED = {
    "prune": ("prune", ["target: 2 layers", "The model is in", "perplexity"]),
    "debug_fsdp": ("continue_pretrain", ["-> NO_SHARD", "This fits", "2 cpu rank(s)", "a whole sharded checkpoint"]),
    "fit_memory": ("finetune", ["GPU rank(s)", "Peak memory", "The model is in"]),
}


def printed_by(name, parameters, folder):
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4)
    [cell] = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    cell.source += "".join(f"\n{key} = {str(value)!r}" for key, value in parameters.items())
    with patch.dict(os.environ, IPYTHONDIR=str(folder / "ipython")):
        NotebookClient(notebook, timeout=300, resources={"metadata": {"path": folder}}).execute()
    return "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", ()))


@pytest.mark.parametrize("name", sorted({path.stem for path in NOTEBOOKS.glob("*.ipynb")} - {"one_job"}))
def test_a_notebook_runs(name, corpus, examples, tmp_path):
    recipe, printed = EXPECTED[name]
    source, data = (
        save_model(tmp_path / "source", max_position_embeddings=256),
        examples if recipe == "finetune" else corpus,
    )
    settings = " ".join(tiny(recipe, source, data, f"runs/{recipe}")[2:])
    text = printed_by(name, {"model": source, "data": f"data_local={data}", "settings": settings}, tmp_path)
    assert [words for words in printed if words not in text] == [], text
    assert (tmp_path / "runs" / recipe / "report.html").exists()


@needs_llama_cpp
def test_the_walk_through_ends_in_a_file_that_answers(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 256, "max_position_embeddings": 256}
    source = save_model(tmp_path / "source", **sizes, eos_token_id=0, bos_token_id=0)
    data = write_records(tmp_path / "job.jsonl", [{"prompt": f"{n} + 1", "response": "the cat"} for n in range(60)])
    parameters = {
        "model": source,
        "data": f"data_local={data}",
        "target": "prune.target.size=120KiB prune.target.vocab_size=auto prune.calibration_sequences=8",
        "settings": "max_duration=32ba save_interval=32ba optimizer.lr=1e-2 precision=fp32",
        "prompt": "7 + 1",
    }
    text = printed_by("one_job", parameters, tmp_path)
    assert "the cat" in text.rpartition("> 7 + 1")[2], text
    assert "Cut to" in text and (tmp_path / "runs/small/exports/q4_0.gguf").stat().st_size <= 120 << 10
