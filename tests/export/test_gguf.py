"""llama.cpp tokenizes as we do, and computes from our files what we measure."""

import copy

import gguf
import pytest
import torch

from composer_ext import prune, stack
from composer_ext.calibration.text import Calibration
from composer_ext.export.gguf import file, ollama
from composer_ext.models import formats, llama_cpp, precisions
from composer_ext.models.decoder import DecoderModules
from composer_ext.models.formats import FORMATS
from composer_ext.quantization.importance import mean_squares
from composer_ext.quantization.model import RoundedWeights
from composer_ext.resumable.tensor_store import TensorStore
from tests.support import llama_cpp as programs
from tests.support.llama_cpp import TEXTS, needs_llama_cpp, tokenizer_like
from tests.support.models import VOCABULARY, largest_difference, tiny_model, tiny_tokenizer, token_ids
from tests.support.recent import DELTA_NET, FULL, WINDOW, recent_model

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "max_position_embeddings": 256}
HEADS = {"head_dim": 16}
ORIGINAL = {"original_max_position_embeddings": 32}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
LONG = {"type": "longrope", "long_factor": [1.0, 2.0, 3.0, 4.0], "short_factor": [1.0, 2.0, 3.0, 4.0]}
GEMMA = {**HEADS, "query_pre_attn_scalar": 16}
EXPERTS = {"moe_intermediate_size": 96}
LINEAR = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
QWEN_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
CLASSIC = {
    "llama": {**HEADS, "rope_scaling": LLAMA_3, "attention_bias": True, "mlp_bias": True},
    "mistral": {"head_dim": 32, "sliding_window": None, "tie_word_embeddings": False},
    "mixtral": HEADS,
    "qwen2": {**HEADS, "rope_scaling": {"rope_type": "yarn", "factor": 8.0, **ORIGINAL}},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {**HEADS, **EXPERTS, "norm_topk_prob": True},
    "gemma2": GEMMA,
    "gemma3_text": {**GEMMA, "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "phi3": {**HEADS, **ORIGINAL, "rope_scaling": LONG},
    "granite": HEADS,
    "granitemoe": {},
}
RECENT = {
    "gemma3": {**GEMMA, "layer_types": [WINDOW, FULL] * 2},
    "gemma4": {**HEADS, "global_head_dim": 32, "hidden_size_per_layer_input": 32},
    "mistral3": {"head_dim": 32, "max_position_embeddings": 262144},
    "qwen2_moe": {**EXPERTS, "decoder_sparse_step": 1, "shared_expert_intermediate_size": 32},
    "qwen3_5_text": {**DELTA_NET, **LINEAR, "rope_parameters": QWEN_ROPE},
    "qwen3_5_moe_text": {**LINEAR, **EXPERTS, "rope_parameters": QWEN_ROPE, "shared_expert_intermediate_size": 32},
}
NAMES = [*CLASSIC, *(RECENT if stack.IS_CURRENT else ())]


def model_of(name):
    build, own = (tiny_model, CLASSIC) if name in CLASSIC else (recent_model, RECENT)
    return build(name, **copy.deepcopy({**SIZES, **own[name]})).eval().requires_grad_(False)


def written(model, format, folder, tokenizer=None, calibrated=False):
    rounded = RoundedWeights(model, precisions.grids_of(model, FORMATS[format]), TensorStore(folder, ""))
    if calibrated:
        rounded.calibrate(Calibration.of(token_ids(64, 32)))
    file.write(folder / "model.gguf", rounded, tokenizer or tiny_tokenizer(), [], format, {})
    return folder / "model.gguf", rounded


def as_read(model, path):
    read = copy.deepcopy(model)
    for weight in read.get_decoder().parameters():
        weight.zero_()
    file.read_into(read, path)
    return read


@pytest.mark.parametrize("name", NAMES)
def test_a_file_reads_back_as_the_weights_that_were_rounded(name, tmp_path):
    model = model_of(name)
    path, rounded = written(model, "q4_0", tmp_path)
    expected = {**model.state_dict(), **{name: rounded[name].values() for name in rounded.grids}}
    read = dict(as_read(model, path).named_parameters())
    assert largest_difference(read, {name: expected[name] for name in read}) < 1e-5
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors} == {"Q4_0", "Q8_0", "F32"}


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.each_stack
@pytest.mark.parametrize("name", NAMES)
def test_llama_cpp_gives_our_logits_for_a_pruned_model(name, tmp_path):
    source = model_of(name)
    shape = DecoderModules(source).shape
    target = {"intermediate_size": 64, "num_hidden_layers": shape.num_hidden_layers - 1}
    target |= {"num_experts": 4} if shape.num_experts > 1 else {}
    model = prune(source, target, token_ids(8), refit=False).requires_grad_(False)
    tokenizer, text = tiny_tokenizer(), " ".join(TEXTS)
    rules = {"model": {}, "pre_tokenizer": {"type": "ByteLevel"}}
    assert formats.problem(FORMATS["q4_0"], model.config.to_dict(), None, rules) is None
    ids = torch.tensor([tokenizer(text)["input_ids"]])
    # In 16 bits, llama.cpp rounds nothing else. With fewer, it rounds the activations to 8 bits too.
    for format, tolerance in (("fp16", 0.004), ("q4_0", 0.06)):
        path, _ = written(model, format, tmp_path, calibrated=format == "q4_0")
        ours, theirs = as_read(model, path)(input_ids=ids).logits[0, -1], programs.last_logits(path, text)
        assert (ours - theirs).norm() < tolerance * ours.norm(), format


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("name", [llama_cpp.SENTENCEPIECE, *llama_cpp._SPLITTERS.values()])
def test_llama_cpp_tokenizes_as_we_do(name, tmp_path):
    tokenizer = tokenizer_like(name)
    path, _ = written(tiny_model(vocab_size=VOCABULARY + 104).requires_grad_(False), "q8_0", tmp_path, tokenizer)
    assert gguf.GGUFReader(path).fields["tokenizer.ggml.pre"].contents() == name
    for text in TEXTS:
        assert programs.tokens(path, text) == tokenizer(text)["input_ids"], text


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.each_stack
@pytest.mark.parametrize(("name", "width"), [("llama", 256), ("llama", 96), ("mixtral", 256)])
def test_q4_k_m_takes_our_importance_matrix_and_no_more_bits_than_we_expect(name, width, tmp_path):
    sizes = {
        "hidden_size": width,
        "intermediate_size": 256,
        "head_dim": 32,
        "num_hidden_layers": 4,
        "initializer_range": 0.02,
    }
    model = tiny_model(name, **sizes, **({"num_local_experts": 8} if name == "mixtral" else {})).requires_grad_(False)
    whole, _ = written(model, "q4_k_m", tmp_path)
    squares = mean_squares(DecoderModules(model), Calibration.of(token_ids(16)))
    file.requantize(whole, path := tmp_path / "small.gguf", "q4_k_m", model, squares)
    reader = gguf.GGUFReader(path)
    assert reader.fields["quantize.imatrix.entries_count"].contents() == 4 * 7
    assert str(tmp_path).encode() not in path.read_bytes()
    bits = precisions.bits_of(model, FORMATS["q4_k_m"])
    expected = sum(model.get_parameter(name).numel() * each / 8 for name, each in bits.items())
    assert 0.97 * expected < sum(tensor.n_bytes for tensor in reader.tensors) <= expected
    ids = torch.tensor([tiny_tokenizer()(TEXTS[0])["input_ids"]])
    ours = as_read(model, path)(ids).logits[0, -1]
    assert (ours - programs.last_logits(path, TEXTS[0])).norm() < 0.1 * ours.norm()


def test_a_modelfile_spells_out_a_plain_template_with_its_default_system_prompt():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (
        "{% if messages[0].role != 'system' %}<system>Be brief.<eos>{% endif %}"
        "{% for turn in messages %}<{{ turn.role }}>{{ turn.content }}<eos>{% endfor %}<assistant>"
    )
    assert ollama.modelfile("a.gguf", tokenizer, []).splitlines() == [
        "FROM ./a.gguf",
        'TEMPLATE """{{ if .System }}<system>{{ .System }}<eos><user>{{ else }}<system>Be brief.<eos><user>{{ end }}'
        '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}<eos><assistant>'
        '{{ else if eq .Role "assistant" }}{{ .Content }}<eos><user>{{ end }}{{ end }}"""',
        'PARAMETER stop "<eos>"',
    ]
    tokenizer.chat_template += "{{ tools }}"
    assert "TEMPLATE" not in ollama.modelfile("a.gguf", tokenizer, [])
