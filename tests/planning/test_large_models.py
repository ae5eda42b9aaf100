"""The plans of real shapes, from their configs alone."""

import json

import pytest

from tests.support.recipes import said_by

WEIGHTS = "memory.offload_weights=true"
LLAMAS = {
    "7b": (4096, 32, 32, 32, 11008, 32000),
    "8b": (4096, 32, 32, 8, 14336, 128256),
    "70b": (8192, 80, 64, 8, 28672, 128256),
}


@pytest.fixture(scope="module")
def llamas(tmp_path_factory):
    """Only their configs."""
    keys = "hidden_size num_hidden_layers num_attention_heads num_key_value_heads intermediate_size vocab_size".split()
    folders = {name: tmp_path_factory.mktemp(name) for name in LLAMAS}
    for name, folder in folders.items():
        config = {"model_type": "llama", "torch_dtype": "bfloat16", "max_position_embeddings": 4096}
        (folder / "config.json").write_text(json.dumps(config | dict(zip(keys, LLAMAS[name], strict=True))))
    return folders


def plan(recipe, model, *settings, card="24GiB"):
    limits = [f"--device-memory={card}", "--host-memory=64GiB", "--json"]
    code, output = said_by(["plan", recipe, f"model.pretrained_model_name_or_path={model}", *settings, *limits])
    assert code == 0, output
    return json.loads(output)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["distil", "shear", "cut"])
def test_the_plan_fits_large_models_on_one_card(case, llamas, corpus):
    references = f"mixture.reference_models=[{llamas['7b']},{llamas['8b']},{llamas['70b']}]"
    arguments = {
        "distil": ["prune", llamas["8b"], "prune.target.parameters=4B", "max_seq_len=2048"],
        "shear": ["sheared_llama_1.3b", llamas["7b"], f"data_local={corpus}", "mixture.proportions=equal", references],
        "cut": ["prune", llamas["70b"], "max_duration=0ba", "max_seq_len=2048"],
    }[case]
    found = plan(*arguments)
    assert not found["as_written"]["fits"] and WEIGHTS in found["choice"]["overrides"], found["advice"]
    assert plan(*arguments, *found["choice"]["overrides"])["as_written"]["fits"]
    assert ("expect roughly" in found["advice"]) == (case != "cut")
    if case == "distil":
        assert "no room to cache the teacher's files" in found["advice"]
    if case == "shear":
        assert found["as_written"]["device"]["phases"]["measuring"] > 140e9


@pytest.mark.slow
def test_when_a_cut_is_what_overflows_the_advice_names_a_setting_that_works(llamas):
    arguments = ["prune", llamas["8b"], "prune.target.intermediate_size=12288", "distill=null", "max_duration=0ba"]
    advice = plan(*arguments, card="4GiB")["advice"]
    assert "while cutting" in advice and "teacher" not in advice and "prune.refit=false" in advice
    assert plan(*arguments, "prune.refit=false", card="4GiB")["choice"]["fits"]
