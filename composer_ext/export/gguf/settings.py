"""What a GGUF file says of its model. Every size is given, since llama.cpp's defaults hold only for uncut models."""

import math
from typing import Any

import gguf
import torch
from torch import Tensor

from composer_ext.models import llama_cpp, survey
from composer_ext.models.decoder import DecoderModules

_UNROTATED = 1e30  # A divisor that leaves a pair of channels still.


def add_settings(writer: gguf.GGUFWriter, decoder: DecoderModules) -> None:
    name, shape = llama_cpp.architecture_of(decoder.architecture), decoder.shape
    config = survey.text_settings(decoder.model)
    window, context = config.get("sliding_window"), config["max_position_embeddings"]
    if window and "gemma" not in name and config.get("use_sliding_window", True):
        context = min(context, window)  # llama.cpp ignores such a window, so it must never be reached.
    writer.add_context_length(context)
    writer.add_vocab_size(len(decoder.embedding.weight))
    writer.add_block_count(shape.num_hidden_layers)
    writer.add_embedding_length(shape.hidden_size)
    writer.add_head_count(shape.num_attention_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    _add_rope(writer, config)
    if name == "gemma4":
        return _add_gemma_4(writer, decoder, config)
    writer.add_feed_forward_length(shape.intermediate_size)
    writer.add_head_count_kv(shape.num_key_value_heads)
    writer.add_key_length(shape.head_dim)
    writer.add_value_length(shape.head_dim)
    rotated = llama_cpp.rope_of(config).get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1
    writer.add_rope_dimension_count(int(shape.head_dim * rotated))
    if decoder.family.experts:
        writer.add_expert_count(shape.num_experts)
        writer.add_expert_used_count(decoder.architecture.experts_per_token)
        writer.add_expert_feed_forward_length(shape.intermediate_size)
        if shared := config.get("shared_expert_intermediate_size"):
            writer.add_expert_shared_feed_forward_length(shared)
    if "gemma" in name:
        writer.add_sliding_window_pattern(shape.window_period)
        _add_gemma(writer, config, config.get("rope_local_base_freq") or config["rope_theta"])
    if "granite" in name:
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])
    if name == "phi3":
        writer.add_sliding_window(0)
    if name.startswith("qwen35"):
        writer.add_rope_dimension_sections([*llama_cpp.rope_of(config).get("mrope_section", (11, 11, 10)), 0])
        writer.add_full_attention_interval(shape.window_period)
        writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
        writer.add_ssm_state_size(config["linear_key_head_dim"])
        writer.add_ssm_group_count(config["linear_num_key_heads"])
        writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
        writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])


def _add_gemma(writer: gguf.GGUFWriter, config: dict[str, Any], local_theta: float) -> None:
    writer.add_sliding_window(config["sliding_window"])
    writer.add_rope_freq_base_swa(local_theta)
    if config["model_type"] == "gemma2":  # It has no way to say that there is no cap.
        writer.add_attn_logit_softcapping(config["attn_logit_softcapping"] or 1e4)
    if config.get("final_logit_softcapping") or config["model_type"] == "gemma2":
        writer.add_final_logit_softcapping(config["final_logit_softcapping"] or 1e4)


def _add_gemma_4(writer: gguf.GGUFWriter, decoder: DecoderModules, config: dict[str, Any]) -> None:
    """Its layers differ in their heads and in their FFN."""
    slides = [kind == "sliding_attention" for kind in config["layer_types"]]
    attentions = [layer.sublayers[0].module for layer in decoder.layers]
    local, whole = (attentions[slides.index(kind)].head_dim for kind in (True, False))
    writer.add_feed_forward_length([layer.sublayers[1].width or 0 for layer in decoder.layers])
    writer.add_head_count_kv([decoder.shape.num_attention_heads // each.num_key_value_groups for each in attentions])
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(whole)
    for add in (writer.add_key_length_swa, writer.add_value_length_swa, writer.add_rope_dimension_count_swa):
        add(local)
    writer.add_sliding_window_pattern(slides)
    writer.add_shared_kv_layers(config["num_kv_shared_layers"])
    writer.add_embedding_length_per_layer_input(config["hidden_size_per_layer_input"] or 0)
    _add_gemma(writer, config, config["rope_parameters"]["sliding_attention"]["rope_theta"])


def _add_rope(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    rope, longest = llama_cpp.rope_of(config), config["max_position_embeddings"]
    original = rope.get("original_max_position_embeddings") or config.get("original_max_position_embeddings") or longest
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(original)
    if rope["rope_type"] == "longrope" and longest > original:
        writer.add_rope_scaling_attn_factors(math.sqrt(1 + math.log(longest / original) / math.log(original)))
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_yarn_beta_fast(rope.get("beta_fast") or 32)
        writer.add_rope_scaling_yarn_beta_slow(rope.get("beta_slow") or 1)
        if rope.get("mscale") and rope.get("mscale_all_dim"):  # They replace the usual factor.
            ours, over, usual = (
                1 + 0.1 * each * math.log(rope["factor"]) for each in (rope["mscale"], rope["mscale_all_dim"], 1)
            )
            writer.add_rope_scaling_attn_factors(ours / over / usual)
    if rope.get("llama_4_scaling_beta"):
        writer.add_attn_temperature_scale(rope["llama_4_scaling_beta"])


def rope_tensors(decoder: DecoderModules) -> dict[str, Tensor]:
    """Return what llama.cpp divides the plain frequencies by."""
    rope = llama_cpp.rope_of(survey.text_settings(decoder.model))
    if rope["rope_type"] == "longrope":
        return {
            f"rope_factors_{kind}.weight": torch.tensor(rope[f"{kind}_factor"]).float() for kind in ("long", "short")
        }
    if rope["rope_type"] not in ("llama3", "proportional"):
        return {}
    buffers = dict(decoder.model.get_decoder().rotary_emb.named_buffers())
    frequencies = buffers["inv_freq" if "inv_freq" in buffers else "full_attention_inv_freq"].float().cpu()
    plain = rope["rope_theta"] ** -(torch.arange(len(frequencies)) / len(frequencies))
    return {"rope_freqs.weight": (plain / frequencies).clamp(max=_UNROTATED)}
