"""What some types need for a tiny model, beyond small sizes. A key may be a path of keys."""

ROTARY = {"rope_type": "default", "rope_theta": 10000.0}
SECTIONS = {"text_config.rope_parameters.mrope_section": [2, 3, 3]}
IMAGE_CODES = {"vq_config.base_channels": 32, "vq_config.channel_multiplier": [1, 1]}
IMAGE_TOKENS = {"vocabulary_map": {"<image>": 60, "<|extra_200|>": 61}}
SHARED_ATTENTION = {
    "attention_hidden_size": 64,
    "attention_head_dim": 32,
    "layers_block_type": ["linear_attention", "hybrid"] * 2,
}
GEMMA_3N = {
    "intermediate_size": 48,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
}
INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
COMPASS = {"rope_parameters": {"full_attention": ROTARY | {"mrope_section": [3, 3, 2]}}}


def in_text(settings):
    return {f"text_config.{key}": value for key, value in settings.items()}


OWN_SETTINGS = {
    "bailing_hybrid": {"num_expert_group": 1},
    "blt": {
        "encoder_hash_byte_group_vocab": 64,
        "encoder_config.hidden_size_global": 32,
        "decoder_config.hidden_size_global": 32,
    },
    "chameleon": IMAGE_CODES | IMAGE_TOKENS,
    "cohere_compass": in_text(COMPASS),
    "cohere_compass_text": COMPASS,
    "deepseek_ocr2": {"text_config.mlp_layer_types": ["dense", *["sparse"] * 3]},
    "dots3_note": in_text({"per_layer_config": {}, "layer_types": ["indexed_attention"] * 4})
    | {
        "vision_config.adapter_in_dim": 32,
        "vision_config.adapter_out_dim": 32,
        "audio_config.adapter_input_size": 32,
        "audio_config.adapter_output_size": 32,
    },
    "emu3": IMAGE_CODES | IMAGE_TOKENS,
    "ernie4_5_vl_moe": in_text(
        {"rope_parameters.mrope_section": [3, 3, 2], "moe_intermediate_size": [32, 16]}
    ),
    "florence2": {"vision_config.embed_dim": [32] * 4},
    "gemma3n_text": GEMMA_3N,
    "glm46v": SECTIONS,
    "glm4v": SECTIONS,
    "glm4v_moe": {"text_config.rope_parameters.mrope_section": [2, 1, 1]},
    "glm_ocr": SECTIONS,
    "glmga": SECTIONS,
    "granite4_vision": {
        "deepstack_layer_map": [[-1, 0]],
        "downsample_rate": "1/7",
        "vision_config.hidden_size": 64,
    },
    "hunyuan_vl": {"text_config.rope_parameters.mrope_section": [2, 2, 2, 2]},
    "inkling2": {"vision_config.text_hidden_size": 32, "vision_config.projection_hidden_dim": 32},
    "inkling2_loop": {"vision_config.text_hidden_size": 32, "vision_config.projection_hidden_dim": 32},
    "janus": IMAGE_CODES | {"vq_config.image_token_embed_dim": 32},
    "kolibri1_1": {"index_layers": [3], "kv_source_layers": [0, 1, 2, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "muse_spark": {
        "text_config.moe_hidden_size": 32,
        "projector_hidden_size": 32,
        "audio_config.hidden_sizes": [32] * 4,
    },
    "qwen2_5_omni_thinker": SECTIONS,
    "qwen2_5_vl": SECTIONS,
    "qwen2_vl": SECTIONS,
    "qwen4_exp": in_text(INDEXER),
    "qwen4_exp_text": INDEXER,
    "reformer": {"is_decoder": True, "axial_pos_embds": False, "attn_layers": ["local"] * 4},
    "step3p7": {"text_config.sliding_window": 8},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 4},
    "xmod": {"default_language": "en_XX"},
    "zamba": SHARED_ATTENTION,
    "zamba2": SHARED_ATTENTION | {"mamba_headdim": 8, "hybrid_layer_ids": [1, 3], "kv_channels": 16},
    "zaya": {"num_experts_per_tok": 1},
}


def with_own_settings(model_type, settings):
    for path, value in OWN_SETTINGS.get(model_type, {}).items():
        *parents, key = path.split(".")
        place = settings
        for parent in parents:
            place = place[parent]
        place[key] = value
    return settings
