"""Tiny models of recent families, each with what makes it awkward to cut. They need transformers 5."""

import copy

import torch
import transformers

from tests.support.models import VOCABULARY, tiny_tokenizer

FULL, WINDOW, LINEAR = "full_attention", "sliding_attention", "linear_attention"
BASE = {
    **{"vocab_size": VOCABULARY, "hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2},
    **{"pad_token_id": 0, "eos_token_id": 0, "bos_token_id": 0, "initializer_range": 0.1, "intermediate_size": 48},
}
DELTA_NET = {
    **{"num_hidden_layers": 5, "layer_types": [LINEAR, LINEAR, LINEAR, FULL, LINEAR], "head_dim": 16},
    **{"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8},
}
MROPE = {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e6,
        "mrope_section": [1, 1, 0],
        "partial_rotary_factor": 0.25,
    }
}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN_EXPERTS = {**ROUTED, "num_experts": 6, "shared_expert_intermediate_size": 24}
GROUPED = {**ROUTED, "n_routed_experts": 6, "n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.0}
CONVOLUTIONS = {"num_hidden_layers": 4, "layer_types": ["conv", FULL, "conv", "conv"]}
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 1, "ssm_state_size": 4, "chunk_size": 8, "head_dim": 8}
GRANITE = {
    **{"num_hidden_layers": 3, "layer_types": [LINEAR, FULL, LINEAR], "shared_intermediate_size": 40},
    **{
        "mamba_n_heads": 4,
        "mamba_d_state": 4,
        "mamba_chunk_size": 8,
        "residual_multiplier": 0.5,
        "logits_scaling": 2.0,
    },
}
# By name: the `model_type`, and its settings.
TEXT = {
    "gemma3_text": {"num_hidden_layers": 4, "layer_types": [WINDOW, FULL] * 2, "sliding_window": 8, "head_dim": 8},
    "gemma4_text": {
        **{"num_hidden_layers": 7, "layer_types": [WINDOW, WINDOW, WINDOW, FULL, WINDOW, WINDOW, FULL]},
        **{"sliding_window": 8, "head_dim": 8, "global_head_dim": 16, "num_kv_shared_layers": 3},
        **{"use_double_wide_mlp": True, "vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 4},
    },
    "qwen3_5_text": {**DELTA_NET, **MROPE},
    "qwen3_5_moe_text": {**DELTA_NET, **MROPE, **QWEN_EXPERTS},
    "qwen3_next": {**DELTA_NET, **QWEN_EXPERTS},
    "ministral3": {"num_hidden_layers": 3, "head_dim": 16},
    "qwen2_moe": {**QWEN_EXPERTS, "num_hidden_layers": 4, "decoder_sparse_step": 2},
    "qwen3_moe": {**ROUTED, "num_experts": 6, "num_hidden_layers": 3, "mlp_only_layers": [0], "head_dim": 8},
    "deepseek_v3": {
        **{
            **GROUPED,
            "num_hidden_layers": 4,
            "first_k_dense_replace": 1,
            "n_shared_experts": 2,
            "num_key_value_heads": 4,
        },
        **{"q_lora_rank": 16, "kv_lora_rank": 8, "qk_nope_head_dim": 4, "qk_rope_head_dim": 4, "v_head_dim": 8},
    },
    "glm4_moe": {**GROUPED, "num_hidden_layers": 3, "head_dim": 16, "attention_bias": True, "use_qk_norm": True},
    "gpt_oss": {
        "num_hidden_layers": 4,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "intermediate_size": 32,
        "head_dim": 8,
        "sliding_window": 8,
    },
    "lfm2": {**CONVOLUTIONS, "intermediate_size": 70, "block_multiple_of": 8},
    "lfm2_moe": {**CONVOLUTIONS, **ROUTED, "num_experts": 6, "num_dense_layers": 1},
    "nemotron_h": {**GROUPED, **MAMBA, "hybrid_override_pattern": "ME*-ME", "moe_shared_expert_intermediate_size": 24},
    "nemotron_h dense": {**MAMBA, "hybrid_override_pattern": "M-*-M-"},
    "granitemoehybrid": {**GRANITE, "num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 32},
    "granitemoehybrid dense": {**GRANITE, "num_local_experts": 0, "num_experts_per_tok": 0},
}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
QWEN_TOWER = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "depth": 1,
    "num_heads": 2,
    "out_hidden_size": 32,
    "patch_size": 4,
}
WRAPPERS = {
    "gemma3": ("gemma3_text", {"vision_config": {**TOWER, "image_size": 8}, "mm_tokens_per_image": 4}),
    "gemma4": (
        "gemma4_text",
        {
            "vision_config": {
                **TOWER,
                "num_key_value_heads": 2,
                "head_dim": 4,
                "position_embedding_size": 4,
                "use_clipped_linears": True,
            }
        },
    ),
    "qwen3_5": ("qwen3_5_text", {"vision_config": {**QWEN_TOWER, "num_position_embeddings": 4}}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"vision_config": {**QWEN_TOWER, "num_position_embeddings": 4}}),
    "mistral3": ("ministral3", {"vision_config": {**TOWER, "image_size": 8}}),
}
NAMES = [*WRAPPERS, *(name for name in TEXT if name not in ("gemma3_text", "qwen3_5_text", "qwen3_5_moe_text"))]


def recent_model(name, **changes):
    inner, outer = WRAPPERS.get(name, (name, None))
    kind, settings = inner.split()[0], copy.deepcopy({**BASE, **TEXT[inner], **changes})
    if outer is None:
        auto, config = transformers.AutoModelForCausalLM, transformers.AutoConfig.for_model(kind, **settings)
    else:
        config = transformers.AutoConfig.for_model(
            name, text_config={"model_type": kind, **settings}, **copy.deepcopy(outer)
        )
        auto = transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    model = auto.from_config(config)
    for tensor in model.state_dict().values():  # One that starts constant would hide a wrong slice.
        if tensor.is_floating_point() and tensor.min() == tensor.max():
            tensor.clamp_(-9, 9).add_(0.1 * torch.randn_like(tensor))
    return model.eval()


def save_recent(folder, name):
    recent_model(name).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def stock_model(folder):
    """Load it as its own class, strictly."""
    config = transformers.AutoConfig.from_pretrained(folder)
    model, problems = getattr(transformers, config.architectures[0]).from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values()), problems
    return model
