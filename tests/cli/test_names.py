"""Names from users' files reach the terminal as text."""

import shlex

from tests.support.models import write_records
from tests.support.recipes import said_by, tiny

CLEAR = "\x1b[2J\x9b2J"


def test_control_codes_in_the_names_of_domains_and_fields_are_spelt_out(source, tmp_path):
    records = [{"prompt": f"Say {number}.", "response": str(number), f"note{CLEAR}": "a"} for number in range(20)]
    (tmp_path / "data" / f"pets{CLEAR}").mkdir(parents=True)
    write_records(tmp_path / "data" / f"pets{CLEAR}" / "a.jsonl", records)
    _, *arguments = tiny("finetune", source, tmp_path / "data", tmp_path / "run", "max_duration=1ba")
    evaluate = ["eval", str(source), f"data_local={tmp_path / 'data'}", "max_seq_len=64"]
    for command in (*([name, *arguments] for name in ("check", "prepare", "train")), evaluate):
        code, output = said_by(command)
        assert code == 0 and r"pets\x1b[2J\x9b2J" in output and not {"\x1b", "\x9b"} & set(output), command

    write_records(tmp_path / "data" / f"pets{CLEAR}" / "a.jsonl", [{f"note{CLEAR}": "a"}])
    code, output = said_by(["check", *arguments, f"save_folder={tmp_path / 'other'}"])
    assert code == 2 and r"note\x1b[2j" in output and "\x1b" not in output


def test_a_suggested_override_can_be_pasted_into_a_shell(source, corpus, tmp_path):
    run = tmp_path / "my $runs"
    command = tiny("continue_pretrain", source, corpus, run, "fsdp_config=null", "max_duration=1ba")
    assert said_by(command)[0] == 0
    for checkpoint in (*run.glob("ep*"), *run.glob("latest*")):
        checkpoint.unlink()
    code, output = said_by([*command, "max_duration=2ba"])
    suggested = output.partition("a new save_folder with ")[2].partition(", and a recipe")[0]
    assert code == 2 and shlex.split(suggested) == [f"model.pretrained_model_name_or_path={run}/huggingface"]
