"""A store keeps what was finished, and never hands back what is damaged or was made from other inputs."""

import torch

from composer_ext.resumable.row_store import RowStore
from composer_ext.resumable.tensor_store import TensorStore


def test_an_entry_is_seen_only_whole_and_under_its_own_inputs(tmp_path):
    store = TensorStore(tmp_path, made_from="a")
    store["first"] = store["second"] = {"x": torch.arange(3.0)}
    file = next((store.folder / "second").glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-1] + b"!")

    again, other = TensorStore(tmp_path, made_from="a"), TensorStore(tmp_path, made_from="b")
    assert again["first"]["x"].tolist() == [0, 1, 2] and "first" in again and "second" not in again
    assert "first" not in other and other.stale() == [store.folder]


def test_only_the_rows_of_a_damaged_file_are_missing(tmp_path):
    RowStore(tmp_path).fill([[0, 1], [2], [3]], lambda numbers: [{"square": n * n} for n in numbers], "Squaring")
    file = tmp_path / "00000002.jsonl"
    file.write_text(file.read_text().replace('"square": 4', '"square": 5'))
    store = RowStore(tmp_path)
    assert store.missing(5) == [2, 4] and store.rows[3] == {"square": 9}
