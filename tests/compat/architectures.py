"""The smallest model of each architecture, built from its config, and a batch for it."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers

from tests.compat.vision import CLASSIFIERS

BATCH, LENGTH, VOCABULARY, PIXELS = 2, 8, 32, 16
IMAGE_TOKEN = VOCABULARY - 1

LAYER = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TEXT = {**LAYER, "vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {**TEXT, "num_key_value_heads": 1, "head_dim": 8, "use_cache": False}
VISION = {**LAYER, "image_size": PIXELS, "patch_size": 8}
TWO_STACKS = {"d_model": 16} | {
    f"{stack}_{name}": size
    for stack in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 32}.items()
}
SEQUENCES = {"vocab_size": VOCABULARY, "decoder_start_token_id": 1, "use_cache": False}
T5 = {**SEQUENCES, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_heads": 2, "num_layers": 1}
RESNET = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1], "layer_type": "basic"}


def tokens(length=LENGTH):
    return torch.randint(3, IMAGE_TOKEN, (BATCH, length))


def pixels():
    return torch.randn(BATCH, 3, PIXELS, PIXELS)


def text():
    """The first row is padded."""
    ids, mask = tokens(), torch.ones(BATCH, LENGTH, dtype=torch.long)
    mask[0, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def images():
    return {"pixel_values": pixels(), "labels": torch.randint(2, (BATCH,))}


def segmented_images():
    return {"pixel_values": pixels(), "labels": torch.randint(2, (BATCH, PIXELS, PIXELS))}


def images_with_boxes():
    labels = [
        {"class_labels": torch.randint(2, (count,)), "boxes": 0.25 + torch.rand(count, 4) / 4}
        for count in torch.randint(1, 4, (BATCH,)).tolist()
    ]
    return {"pixel_values": pixels(), "labels": labels}


def captioned_images():
    return {"pixel_values": pixels(), "input_ids": tokens(), "return_loss": True}


def text_around_images():
    batch = text()
    batch["input_ids"][:, 1:5] = IMAGE_TOKEN  # one for each patch
    return {**batch, "pixel_values": pixels()}


def spectrograms():
    return {"input_features": torch.randn(BATCH, 4, 2 * LENGTH), "labels": tokens()}


def waveforms():
    return {"input_values": torch.randn(BATCH, 64), "labels": tokens(3)}


@dataclass(frozen=True)
class Architecture:
    kind: str
    model_class: str
    config: dict
    batch: Callable = text
    adapt: Callable = lambda model: model

    def build(self):
        model_class = getattr(transformers, self.model_class)
        config = model_class.config_class(**self.config)
        _without_noise(config)
        return self.adapt(model_class(config)).train()


def _without_noise(config):
    """Compiled code draws other random numbers than eager code does."""
    for name, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            _without_noise(value)
        elif isinstance(value, float) and ("drop" in name or "jitter" in name):
            setattr(config, name, 0.0)


def lora(model):
    import peft  # Only the `compat` extra has it.

    # By default one factor is zero, and so is the other's gradient.
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def checkpointed_lora(model):
    renamed = getattr(model, "activation_checkpointing_enable", None)  # in later transformers
    (renamed or model.gradient_checkpointing_enable)()
    return lora(model)


ARCHITECTURES = {
    "gpt2": Architecture(
        "decoder",
        "GPT2LMHeadModel",
        {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": VOCABULARY, "use_cache": False},
    ),
    "llama": Architecture("decoder", "LlamaForCausalLM", DECODER),
    "qwen3": Architecture("decoder", "Qwen3ForCausalLM", DECODER),
    "gemma2": Architecture("decoder", "Gemma2ForCausalLM", {**DECODER, "sliding_window": 4}),
    "gpt-neox": Architecture("decoder", "GPTNeoXForCausalLM", {**TEXT, "use_cache": False}),
    "mamba": Architecture(
        "decoder",
        "MambaForCausalLM",
        {
            "hidden_size": 16,
            "num_hidden_layers": 1,
            "state_size": 4,
            "vocab_size": VOCABULARY,
            "use_cache": False,
        },
    ),
    "bert": Architecture("encoder", "BertForMaskedLM", TEXT),
    "deberta-v2": Architecture(
        "encoder", "DebertaV2ForMaskedLM", {**TEXT, "relative_attention": True}
    ),
    "modernbert": Architecture(
        "encoder",
        "ModernBertForMaskedLM",
        {**TEXT, "cls_token_id": 1, "sep_token_id": 2, "sparse_prediction": True},
    ),
    "t5": Architecture("encoder-decoder", "T5ForConditionalGeneration", T5),
    "bart": Architecture(
        "encoder-decoder", "BartForConditionalGeneration", {**TWO_STACKS, **SEQUENCES}
    ),
    "mixtral": Architecture(
        "experts",
        "MixtralForCausalLM",
        {**DECODER, "num_local_experts": 4, "output_router_logits": True},
    ),
    "qwen3-moe": Architecture(
        "experts",
        "Qwen3MoeForCausalLM",
        {
            **DECODER,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 16,
            "experts_implementation": "eager",  # a loop over the experts that got tokens
        },
    ),
    "switch": Architecture(
        "experts",
        "SwitchTransformersForConditionalGeneration",
        {
            **T5,
            "num_decoder_layers": 1,
            "num_sparse_encoder_layers": 1,
            "num_sparse_decoder_layers": 1,
            "num_experts": 2,
        },
    ),
    "clip": Architecture(
        "vision-language",
        "CLIPModel",
        {"text_config": TEXT, "vision_config": VISION, "projection_dim": 8},
        captioned_images,
    ),
    "llava": Architecture(
        "vision-language",
        "LlavaForConditionalGeneration",
        {
            "text_config": {**DECODER, "model_type": "llama"},
            "vision_config": {**VISION, "model_type": "clip_vision_model"},
            "image_token_index": IMAGE_TOKEN,
            "vision_feature_layer": -1,
        },
        text_around_images,
    ),
    "whisper": Architecture(
        "speech",
        "WhisperForConditionalGeneration",
        {
            **TWO_STACKS,
            **SEQUENCES,
            "num_mel_bins": 4,
            "max_source_positions": LENGTH,
            "pad_token_id": 0,
            "bos_token_id": 1,
            "eos_token_id": 2,
        },
        spectrograms,
    ),
    "wav2vec2": Architecture(
        "speech",
        "Wav2Vec2ForCTC",
        {
            **TEXT,
            "conv_dim": [8],
            "conv_kernel": [8],
            "conv_stride": [4],
            "num_conv_pos_embeddings": 4,
            "num_conv_pos_embedding_groups": 2,
            "mask_time_prob": 0.0,
        },
        waveforms,
    ),
    "detr": Architecture(
        "detection",
        "DetrForObjectDetection",
        {**TWO_STACKS, "backbone_config": {**RESNET, "model_type": "resnet"}, "num_queries": 4},
        images_with_boxes,
    ),
    "yolos": Architecture(
        "detection",
        "YolosForObjectDetection",
        {**VISION, "image_size": [PIXELS, PIXELS], "num_detection_tokens": 4},
        images_with_boxes,
    ),
    "vit": Architecture("vision", "ViTForImageClassification", VISION, images),
    "swin": Architecture(
        "vision",
        "SwinForImageClassification",
        {"image_size": PIXELS, "embed_dim": 8, "depths": [1], "num_heads": [2], "window_size": 2},
        images,
    ),
    "segformer": Architecture(
        "vision",
        "SegformerForSemanticSegmentation",
        {
            "num_encoder_blocks": 1,
            "depths": [1],
            "hidden_sizes": [8],
            "sr_ratios": [2],
            "num_attention_heads": [2],
            "decoder_hidden_size": 8,
        },
        segmented_images,
    ),
    "resnet": Architecture("convnet", "ResNetForImageClassification", RESNET, images),
    "convnext": Architecture(
        "convnet",
        "ConvNextForImageClassification",
        {"num_stages": 1, "hidden_sizes": [8], "depths": [1], "layer_scale_init_value": 1.0},
        images,
    ),
    "regnet": Architecture(
        "convnet",
        "RegNetForImageClassification",
        {**RESNET, "layer_type": "y", "groups_width": 4},
        images,
    ),
    "lora": Architecture("LoRA", "LlamaForCausalLM", DECODER, adapt=lora),
    "lora-checkpointed": Architecture("LoRA", "LlamaForCausalLM", DECODER, adapt=checkpointed_lora),
}
if importlib.util.find_spec("timm"):
    ARCHITECTURES |= CLASSIFIERS
