"""Architectures from transformers with tiny configurations, at sizes at which their layers do most of the work."""

import torch
import transformers as hf

from tests.support import IGNORE, lopsided

WORDS, STEPS, WIDTH = 99, 12, 32
LAYERS = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
TEXT = {**LAYERS, "vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {**TEXT, "num_key_value_heads": 2}
VISION = {**LAYERS, "image_size": 32, "patch_size": 8}
STACKS = {
    "d_model": WIDTH,
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 64 for side in ("encoder", "decoder")},
}
TOKENS = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
T5 = {**TOKENS, "d_model": WIDTH, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
WAVES = {
    **TEXT,
    "conv_dim": (16, 16),
    "conv_stride": (4, 2),
    "conv_kernel": (8, 4),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}


def tokens(rows):
    mask = (torch.arange(STEPS) < torch.linspace(STEPS, 4, rows)[:, None]).long()
    return {"input_ids": torch.randint(3, WORDS - 9, (rows, STEPS)) * mask, "attention_mask": mask}


def text(rows):
    batch = tokens(rows)
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORE)}


def classified_text(rows):
    return tokens(rows) | {"labels": torch.randint(2, (rows,))}


def pixels(rows):
    return {"pixel_values": lopsided(rows, 3, 32, 32)}


def images(rows):
    return pixels(rows) | {"labels": torch.randint(2, (rows,))}


def segmented(rows):
    return pixels(rows) | {"labels": torch.randint(2, (rows, 32, 32))}


def boxes(rows):
    labels = [
        {"class_labels": torch.randint(2, (row % 3,)), "boxes": torch.rand(row % 3, 4) / 3 + 0.2} for row in range(rows)
    ]
    return pixels(rows) | {"labels": labels}


def pairs(rows):
    return tokens(rows) | pixels(rows) | {"return_loss": True}


def speech(rows):
    return {"input_values": lopsided(rows, 400), "labels": text(rows)["labels"]}


def spectrograms(rows):
    return {"input_features": lopsided(rows, 8, 32), "labels": text(rows)["labels"]}


def captions(rows):
    return text(rows) | pixels(rows)


def with_image_tokens(rows, count):
    batch = text(rows)
    batch["input_ids"][:, :count] = WORDS - 1
    return batch


def llava_batch(rows):
    return with_image_tokens(rows, 4) | pixels(rows)


def qwen_vl_batch(rows):
    batch = with_image_tokens(rows, 4)
    kinds = (batch["input_ids"] == WORDS - 1).int()
    grids = torch.tensor([[1, 4, 4]] * rows)
    return batch | {"pixel_values": lopsided(rows * 16, 96), "image_grid_thw": grids, "mm_token_type_ids": kinds}


EXPERTS = {**DECODER, "num_experts_per_tok": 2, "output_router_logits": True}
QWEN_VL = {
    "text_config": DECODER
    | {"rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e4}},
    "vision_config": {"depth": 1, "embed_dim": WIDTH, "hidden_size": WIDTH, "num_heads": 4, "patch_size": 4},
    "image_token_id": WORDS - 1,
}
LLAVA = {
    "text_config": DECODER | {"model_type": "llama"},
    "vision_config": VISION | {"model_type": "clip_vision_model", "patch_size": 16},
    "image_token_index": WORDS - 1,
}
TOWERS = {"text_config": TEXT, "vision_config": VISION}

ARCHITECTURES = {
    "BertForMaskedLM": (TEXT, text),
    "RobertaForSequenceClassification": (TEXT, classified_text),
    "AlbertForMaskedLM": (TEXT | {"embedding_size": 16}, text),
    "DistilBertForMaskedLM": ({"vocab_size": WORDS, "dim": WIDTH, "n_layers": 2, "n_heads": 4, "hidden_dim": 64}, text),
    "DebertaV2ForMaskedLM": (
        TEXT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "max_position_embeddings": 16},
        text,
    ),
    "ModernBertForMaskedLM": (TEXT | {"cls_token_id": 1, "sep_token_id": 2}, text),
    "LongformerForMaskedLM": (TEXT | {"attention_window": 4}, text),
    "XLNetForSequenceClassification": (
        {"vocab_size": WORDS, "d_model": WIDTH, "n_layer": 2, "n_head": 4, "d_inner": 64},
        classified_text,
    ),
    "GPT2LMHeadModel": (TEXT, text),
    "GPT2ForSequenceClassification": (TEXT, classified_text),
    "GPTNeoXForCausalLM": (TEXT, text),
    "OPTForCausalLM": (TEXT | {"ffn_dim": 64, "word_embed_proj_dim": WIDTH}, text),
    "BloomForCausalLM": ({"vocab_size": WORDS, "hidden_size": WIDTH, "n_layer": 2, "n_head": 4}, text),
    "FalconForCausalLM": (TEXT, text),
    "LlamaForCausalLM": (DECODER, text),
    "Gemma2ForCausalLM": (DECODER | {"head_dim": 8, "sliding_window": 4}, text),
    "Qwen3ForCausalLM": (DECODER | {"head_dim": 8}, text),
    "MambaForCausalLM": ({"vocab_size": WORDS, "hidden_size": WIDTH, "num_hidden_layers": 1, "state_size": 4}, text),
    "T5ForConditionalGeneration": (T5, text),
    "BartForConditionalGeneration": (STACKS | TOKENS, text),
    "MixtralForCausalLM": (EXPERTS | {"num_local_experts": 4}, text),
    "Qwen2MoeForCausalLM": (
        EXPERTS | {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
        text,
    ),
    "SwitchTransformersForConditionalGeneration": (
        T5
        | {
            "num_experts": 4,
            "expert_capacity": 4,
            "num_decoder_layers": 2,
            "num_sparse_encoder_layers": 1,
            "num_sparse_decoder_layers": 1,
        },
        text,
    ),
    "Wav2Vec2ForCTC": (WAVES, speech),
    "HubertForCTC": (WAVES, speech),
    "WhisperForConditionalGeneration": (
        STACKS | TOKENS | {"num_mel_bins": 8, "max_source_positions": 16},
        spectrograms,
    ),
    "ViTForImageClassification": (VISION, images),
    "ViTMAEForPreTraining": (
        VISION
        | {
            "decoder_hidden_size": WIDTH,
            "decoder_num_hidden_layers": 1,
            "decoder_num_attention_heads": 4,
            "decoder_intermediate_size": 64,
        },
        pixels,
    ),
    "SwinForImageClassification": (
        {"image_size": 32, "patch_size": 2, "embed_dim": 16, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4},
        images,
    ),
    "ResNetForImageClassification": (RESNET, images),
    "ConvNextForImageClassification": ({"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}, images),
    "SegformerForSemanticSegmentation": (
        {
            "num_encoder_blocks": 2,
            "depths": [1, 1],
            "sr_ratios": [2, 1],
            "hidden_sizes": [8, 16],
            "patch_sizes": [7, 3],
            "strides": [4, 2],
            "num_attention_heads": [1, 2],
            "mlp_ratios": [2, 2],
            "decoder_hidden_size": 16,
        },
        segmented,
    ),
    "DetrForObjectDetection": (
        STACKS | {"num_queries": 5, "backbone_config": RESNET | {"model_type": "resnet", "out_indices": [2]}},
        boxes,
    ),
    "YolosForObjectDetection": (VISION | {"image_size": [32, 32], "num_detection_tokens": 5}, boxes),
    "CLIPModel": (TOWERS | {"projection_dim": 16}, pairs),
    "SiglipModel": (TOWERS, pairs),
    "BlipForConditionalGeneration": (TOWERS | {"text_config": TEXT | {"encoder_hidden_size": WIDTH}}, captions),
    "LlavaForConditionalGeneration": (LLAVA, llava_batch),
    "Qwen2VLForConditionalGeneration": (QWEN_VL, qwen_vl_batch),
}


def build(name):
    """Return the model without dropout, and a function that makes a batch of some number of rows."""
    options, batch = ARCHITECTURES[name]
    cls = getattr(hf, name)
    return cls(cls.config_class(**options)).eval(), batch
