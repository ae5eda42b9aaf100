import inspect
import json
import pkgutil
import subprocess
import sys

import pytest

from composer_ext import recipes
from composer_ext.cli import main
from composer_ext.config import components
from composer_ext.config.load import bundled_recipes, load
from composer_ext.errors import ConfigError
from tests.support.models import save_model
from tests.support.recipes import tiny


@pytest.fixture
def command(source, corpus, tmp_path):
    return tiny("prune", source, corpus, tmp_path / "run")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("max_durration=5ba", "max_durration: unknown key. Did you mean max_duration?"),
        ("max_duration=100", "max_duration: 100 is not valid: it needs a positive amount and a unit"),
        ("prune.target.layers=3", "prune.target.layers: unknown key."),
        ("prune.method=activations", "prune.method: 'activations' is not known. Did you mean activation?"),
        ("prune.target.num_attention_heads=7", "Use 6 or 8"),
        ("prune=3", "prune: 3 is not valid: it should hold keys and values"),
        ("global_train_batch_size=0", "global_train_batch_size: 0 is not valid"),
        ("max_seq_len=65", "max_seq_len: 65 is more than the model's limit of 64"),
        ("fsdp_config.sharding_strategy=FUL_SHARD", "Did you mean FULL_SHARD?"),
        ("fsdp_config={state_dict_type: full, fallback: error}", "conflicts with NO_SHARD"),
        ("fsdp_config.save_planner=x", "fsdp_config.save_planner: remove this key"),
        ("optimizer.name=adam_minni", "optimizer.name: 'adam_minni' is not known. Did you mean adam_mini?"),
        ("optimizer.weight_decy=0.1", "optimizer.weight_decy: adam_mini has no such key. Did you mean weight_decay?"),
        ("optimizer.lr=fast", "optimizer.lr: 'fast' is not a number"),
        ("scheduler.t_warmup=5", "scheduler.t_warmup: 5 does not go with"),
        ("callbacks.speed_moniter={}", "Did you mean speed_monitor?"),
        ("callbacks.hf_checkpointer={}", "callbacks.hf_checkpointer.save_folder: this key is required"),
        ("save_weights_only=true", "save_weights_only: remove this key"),
        ("data_local=/no/such/data", "data_local: there is no file or folder /no/such/data"),
        ("model.pretrained_model_name_or_path=/no/such/model", "there is no folder /no/such/model"),
        (
            "mixture.proportions={pets: 1, sum: 1}",
            "mixture.proportions.sum: the data has no such domain. Did you mean sums?",
        ),
        ("load_path=/no/such.pt", "load_path: there is no checkpoint"),
        ("seed=${variables.absent}", "seed: Interpolation key 'variables.absent' not found"),
        ("seed", "seed: an override is written key=value"),
    ],
)
def test_a_mistake_names_its_key_and_writes_nothing(command, override, message, tmp_path, capsys):
    assert main([*command, override]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_mistake_is_found_before_the_slow_imports(command):
    code = (
        "import sys; from composer_ext.cli import main; code = main(sys.argv[1:]);"
        "assert not {'torch', 'transformers', 'composer', 'datasets'} & set(sys.modules); sys.exit(code)"
    )
    last_check = "mixture.proportions={pets: 1}"
    result = subprocess.run([sys.executable, "-c", code, *command, last_check], capture_output=True, text=True)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)


def test_a_teacher_must_match(command, tmp_path, capsys):
    def check(teacher):
        return main(["check", *command[1:], f"distill.teacher={teacher}"]), capsys.readouterr().err

    def edited(name, edit):
        file = save_model(tmp_path / name) / "tokenizer.json"
        rules = json.loads(file.read_text())
        edit(rules)
        file.write_text(json.dumps(rules))
        return file.parent

    def swap(rules):
        vocabulary = rules["model"]["vocab"]
        vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]

    padded = save_model(tmp_path / "padded", vocab_size=320)
    assert check(padded)[0] == 0
    code, errors = check(edited("other", swap))
    assert code == 2 and "distill.teacher: it has another tokenizer: id 65 is 'a' to the model, and 'b'" in errors
    assert "it embeds 280 tokens" in check(save_model(tmp_path / "short", vocab_size=280))[1]
    assert "Set distill.hidden_weight=0" in check(save_model(tmp_path / "narrow", hidden_size=16))[1]

    bare = save_model(tmp_path / "bare")
    for file in (*bare.glob("*token*"), *padded.glob("*token*")):
        file.unlink()
    assert check(bare)[0] == 0 and "distill.teacher: its vocabulary has 320 entries" in check(padded)[1]


def test_yaml_as_people_save_it(tmp_path):
    text = bundled_recipes()["prune"].read_text()
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "a.yaml").write_bytes(text.replace(": null", ": None").replace("\n", "\r\n").encode(encoding))
        assert load(str(tmp_path / "a.yaml")) == load("prune")
    assert load("prune", ["optimizer.lr='4.0e-4'"]) == load("prune", ["optimizer.lr=4e-4"])
    for spelling in ("null", "None", "False", ""):
        assert load("prune", [f"fsdp_config={spelling}"]).fsdp_config is None
    for broken, line in (("a: 1\nb: [\nc: 2\n", 4), ("a: 1\n\tb: 2\n", 2), ("a: 1\nb: 2\na: 3\n", 3)):
        (tmp_path / "a.yaml").write_text(broken)
        with pytest.raises(ValueError, match=f"a.yaml, line {line}: "):
            load(str(tmp_path / "a.yaml"))


def test_check_shows_the_shims_result(command, capsys):
    degrees = "fsdp_config.data_parallel_shard_degree=2"
    assert main(["check", *command[1:], "--world-size", "4", degrees, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["fsdp_config"]["sharding_strategy"] == "HYBRID_SHARD"
    assert [change["key"] for change in result["changes"]] == ["sharding_strategy", "data_parallel_replicate_degree"]
    assert main(["check", *command[1:], "fsdp_config.state_dict_type=full"]) == 0
    assert "state_dict_type: full -> sharded" in capsys.readouterr().out


@pytest.mark.parametrize("recipe", bundled_recipes())
def test_every_bundled_recipe_loads(recipe):
    config = load(recipe, ["data_local=anything"])
    components.check_components(config)
    assert config.folder == f"runs/{recipe}"


@pytest.mark.foundry
@pytest.mark.parametrize("kind", components.NAMES)
def test_our_tables_match_llm_foundrys_registries(kind):
    from llmfoundry import registry

    registered = getattr(registry, kind).get_all() | (
        registry.callbacks_with_config.get_all() if kind == "callbacks" else {}
    )
    assert set(components.NAMES[kind]) - {"rmsprop"} == set(registered) - {"safe_checkpoint_saver"}
    from_composer = {name: built for name, built in registered.items() if built.__module__.startswith("composer.")}
    from_composer.pop("load_checkpoint", None)  # It is refused.
    ours = {name: pkgutil.resolve_name(path) for name, path in components.WITHOUT_FOUNDRY[kind].items()}
    assert {name: built for name, built in ours.items() if name not in ("adam_mini", "rmsprop")} == from_composer
    for name, arguments in components.ARGUMENTS.get(kind, {}).items():
        if name not in ("adam_mini", "rmsprop"):
            constructor = registered[name].__init__
            hidden = [cell.cell_contents for cell in constructor.__closure__ or ()]  # Behind a warning decorator.
            constructor = next(filter(inspect.isfunction, hidden), constructor)
            assert set(arguments) == set(inspect.signature(constructor).parameters) - {"self", "params"}


def test_automatic_precision_spares_gpt_neox(source, corpus, tmp_path):
    def precision(model, given):
        return recipes.check(
            load("continue_pretrain", tiny("continue_pretrain", model, corpus, tmp_path, given)[2:]), 1
        ).precision

    neox = save_model(tmp_path / "neox", "gpt_neox")
    assert (precision(neox, "precision=auto"), precision(source, "precision=auto")) == ("fp32", "auto")
    assert precision(neox, "precision=amp_bf16") == "amp_bf16"


@pytest.mark.parametrize(
    "change",
    [
        lambda text: f"```yaml\n{text}```\n",
        lambda text: text.replace("\n  ", "\n\xa0\xa0").replace(": ", ":\xa0"),
        lambda text: text.replace("null", "None").replace(": auto", ": AUTO").replace("offload: none", "offload: None"),
        lambda text: text.replace("null", "False").replace("offload: none", "offload: off"),
        lambda text: text + "save_overwrite: false\n",
    ],
)
def test_a_recipe_as_people_write_it_reads_like_a_clean_one(change, tmp_path):
    (tmp_path / "a.yaml").write_text(change(bundled_recipes()["finetune"].read_text()))
    assert load(str(tmp_path / "a.yaml")) == load("finetune")


def test_sizes_and_switches_as_people_write_them():
    sizes = {load("finetune", [f"memory.budget={size}"]).memory.budget for size in ("24GiB", "24GB", "24 gb", "24G")}
    assert sizes == {24 << 30}
    assert load("finetune", ["callbacks={a: None, b: false, c: true}"]).callbacks == {"a": None, "b": None, "c": {}}
    with pytest.raises(ConfigError, match="memory.budget: .*such as 24GiB"):
        load("finetune", ["memory.budget=24"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a: " + "[" * 5000, "line 1: a recipe may nest 32 deep"),
        ("a0: &a0 [1]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 20)), "20,000 keys"),
        ("#" * (2 << 20), "too large"),
        ("a:\n\tb: 1", "line 2: .* Indent with spaces"),
    ],
    ids=["deep", "aliases", "long", "tabs"],
)
def test_a_recipe_past_the_limits_is_refused(text, words, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(ConfigError, match=words):
        load(str(tmp_path / "a.yaml"))


@pytest.mark.parametrize(
    ("family", "neurons", "setting", "expected"),
    [("llama", 48, "auto", 96), ("llama", 14336, "auto", 3584), ("mixtral", 512, "auto", 384), ("llama", 14336, 5, 5)],
)
def test_a_wider_model_is_calibrated_on_more_text(family, neurons, setting, expected, tmp_path):
    settings = [f"model.pretrained_model_name_or_path={save_model(tmp_path, family, intermediate_size=neurons)}"]
    settings += ["max_seq_len=64", "prune.target.num_hidden_layers=2", f"prune.calibration_sequences={setting}"]
    assert recipes.check(load("prune", settings), 1).calibration_sequences == expected
