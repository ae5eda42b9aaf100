"""The steps of test_both_stacks.py. Each stack's own Python runs them: `python -m tests.stack.steps STEP ROOT`."""

import shutil
import sys
from pathlib import Path

import torch
from tokenizers import processors
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from composer_ext import stack
from composer_ext.export.checkpoints import export
from composer_ext.models import hub
from composer_ext.models.families import FAMILIES
from composer_ext.stack import tokenizers
from tests.support import models
from tests.support.ranks import remember_composers_commit, shorten_answers
from tests.support.recipes import run_all, tiny

OWN, OTHER = ("current", "pinned") if stack.IS_CURRENT else ("pinned", "current")
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
EXPERTS = {"num_experts_per_tok": 2, "num_key_value_heads": 2, "output_router_logits": True, "rope_theta": 300.0}
WINDOWS = {"sliding_window": 8, "head_dim": 8, "num_key_value_heads": 2, "num_hidden_layers": 4}
CURRENT_ONLY = ("olmo3", "smollm3", "ministral3", *(name for name, family in FAMILIES.items() if family.is_surveyed))
# Each has settings that the two versions spell differently, at values that are nobody's default.
MODELS = {
    **{family: {"rope_theta": 300.0} for family in FAMILIES if family not in CURRENT_ONLY},
    "llama": {"rope_theta": 500_000.0, "rope_scaling": {**LLAMA3, "original_max_position_embeddings": 16}},
    "qwen3": {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}},
    "gpt_neox": {"rotary_pct": 0.5, "rotary_emb_base": 300},
    # By default, stock transformers 4 leaves out the cap on attention scores, and 5 applies it.
    "gemma2": {**WINDOWS, "rope_theta": 300.0, "attn_logit_softcapping": None},
    "gemma3_text": {**WINDOWS, "sliding_window_pattern": 3, "rope_theta": 300.0, "rope_local_base_freq": 50.0},
    "phi": {"partial_rotary_factor": 0.5, "rope_theta": 300.0, "num_attention_heads": 4},
    "phi3": {
        "num_attention_heads": 4,
        "original_max_position_embeddings": 32,
        "rope_scaling": {"type": "longrope", "short_factor": [1.5, 2.0], "long_factor": [3.0, 4.0]},
    },
    "mixtral": {**EXPERTS, "num_local_experts": 4},
    "qwen3_moe": {**EXPERTS, "num_experts": 4},
    "olmoe": {**EXPERTS, "num_experts": 4},
    "granitemoe": {**EXPERTS, "num_local_experts": 4},
}
# By name: the recipe, the model, and overrides.
RUNS = {
    **{name: ("prune" if name in FAMILIES else "continue_pretrain", name, []) for name in MODELS},
    # The key bias has no gradient where it is not rotated, and Adam would make steps out of its rounding errors.
    "phi": ("continue_pretrain", "phi", ["optimizer.eps=1e-6"]),
    "shear": ("shear", "llama", []),
    "adamw": ("continue_pretrain", "mixtral", ["optimizer.name=decoupled_adamw", "optimizer.eps=1e-6"]),
    "lora": ("finetune", "llama", ["model.peft_config.r=4"]),
    "local": ("finetune", "qwen2", ["fsdp_config.state_dict_type=local"]),
}
CHAT = [{"role": "user", "content": "the cat<turn>"}, {"role": "assistant", "content": "1 + 2"}]


def tokenizer_with_bos():
    tokenizer = models.tiny_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<bos>", "additional_special_tokens": ["<turn>"]})
    bos = [("<bos>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=bos)
    return tokenizer


@torch.no_grad()
def behaviour(model, tokenizer):
    chat = tokenizer.apply_chat_template(CHAT, tokenize=False)
    encoded = tokenizer(chat)
    return {
        "logits": model.float().eval()(models.token_ids(length=24)).logits,
        "tokens": (
            dict(encoded),
            tokenizer.decode(encoded["input_ids"], skip_special_tokens=True),
            tokenizer.eos_token_id,
        ),
    }


def stock_behaviour(folder):
    model, found = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not found["missing_keys"] and not found["unexpected_keys"], (folder, found)
    # For this family, version 5 takes Qwen's own rules whatever the files say, and the tiny tokenizer has others.
    loader = PreTrainedTokenizerFast if model.config.model_type == "qwen2" else AutoTokenizer
    return behaviour(model, loader.from_pretrained(folder))


def command(root, name, writer, folder):
    recipe, model, overrides = RUNS[name]
    data = root / ("sums.jsonl" if recipe == "finetune" else "corpus")
    if model == "gpt_neox":
        overrides = ["prune.target={num_attention_heads: 3, num_key_value_heads: 3, hidden_size: 24}"]
    if recipe == "prune" and FAMILIES[model].experts:
        overrides = ["prune.target.num_experts=3"]
    if recipe == "prune":  # A random teacher alone may raise the loss, and then the result would be the cut.
        overrides = [*overrides, "distill.weight=0.5"]
    settings = ["max_duration=4ba", "save_num_checkpoints_to_keep=-1", "eval_sequences=1", *overrides]
    return tiny(recipe, root / writer / "sources" / model, data, folder, *settings)


def write_sources(root):
    tokenizer = tokenizer_with_bos()
    for name, changes in MODELS.items():
        folder = root / OWN / "sources" / name
        models.tiny_model(name, vocab_size=310, **changes).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return {name: stock_behaviour(root / OWN / "sources" / name) for name in MODELS}


def train_on_the_others(root):
    run_all(*(command(root, name, OTHER, root / OWN / "runs" / name) for name in RUNS))
    folders = {name: str(root / OTHER / "sources" / name) for name in MODELS}
    return {name: behaviour(hub.load_model(folder), tokenizers.load(folder)) for name, folder in folders.items()}


def resume_the_others(root):
    for name in RUNS:
        folder = shutil.copytree(root / OTHER / "runs" / name, root / OWN / "resumed" / name, symlinks=True)
        [last] = (path for path in folder.glob("ep0-ba4*") if path.is_dir() or path.suffix == ".pt")
        export(last, root / OWN / "exported" / name)
        for path in (*folder.glob("ep0-ba4*"), folder / "huggingface"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        run_all(command(root, name, OWN, folder))
    folders = {(maker, name): root / maker / "runs" / name / "huggingface" for maker in (OWN, OTHER) for name in RUNS}
    folders.update({("exported", name): root / OWN / "exported" / name for name in RUNS})
    return {key: stock_behaviour(folder) for key, folder in folders.items()}


if __name__ == "__main__":
    step, root = sys.argv[1], Path(sys.argv[2])
    remember_composers_commit()
    shorten_answers()
    torch.save(globals()[step](root), root / f"{step}-{OWN}.pt")
