"""Each notebook runs in a real kernel, on a tiny model."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.models import save_model
from tests.support.recipes import tiny

pytestmark = pytest.mark.slow

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
# The recipe that each runs, and what its cells must print.
EXPECTED = {
    "prune": ("prune", ["target: 2 layers", "The model is in", "perplexity"]),
    "debug_fsdp": ("continue_pretrain", ["-> NO_SHARD", "This fits", "2 cpu rank(s)", "a whole sharded checkpoint"]),
    "fit_memory": ("finetune", ["GPU rank(s)", "Peak memory", "The model is in"]),
}


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs(path, corpus, examples, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    recipe, printed = EXPECTED[path.stem]
    source, data = (
        save_model(tmp_path / "source", max_position_embeddings=256),
        examples if recipe == "finetune" else corpus,
    )
    settings = " ".join(tiny(recipe, source, data, f"runs/{recipe}")[2:])
    notebook = nbformat.read(path, 4)
    [parameters] = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    parameters.source += f"\nmodel, data, settings = '{source}', 'data_local={data}', '{settings}'"
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    text = "".join(output.get("text", "") for output in outputs)
    assert [words for words in printed if words not in text] == [], text
    assert (tmp_path / "runs" / recipe / "report.html").exists()
