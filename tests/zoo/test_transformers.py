"""Tiny random configurations of transformers' architectures, each trained with AdamW."""

import copy
from functools import partial

import pytest
from support import need

from zoo import training
from zoo.harness import Member, check_resume, each_member, each_source

torch = need("torch")

pytestmark = pytest.mark.usefixtures("offline")

QUICK = {"LlamaForCausalLM", "T5ForConditionalGeneration", "Wav2Vec2ForCTC", "DetrForObjectDetection"}

VOCABULARY = 64
IMAGE_TOKEN = VOCABULARY - 1
IMAGE_SIZE = 32
PATCHES = 4


def tokens(length=8):
    """Draw tokens that are neither special nor the image's."""
    return torch.randint(3, IMAGE_TOKEN, (2, length))


def pixels(size=IMAGE_SIZE):
    return torch.randn(2, 3, size, size)


def text():
    ids = tokens()
    return {"input_ids": ids, "labels": ids}


def images():
    return {"pixel_values": pixels(), "labels": torch.randint(2, (2,))}


def unlabelled_images():
    return {"pixel_values": pixels()}


def boxes():
    labels = [{"class_labels": torch.randint(2, (2,)), "boxes": 0.2 + 0.3 * torch.rand(2, 4)} for _ in range(2)]
    return {"pixel_values": pixels(64), "labels": labels}


def waveforms():
    return {"input_values": torch.randn(2, 800), "labels": tokens(4)}


def spectrograms():
    return {"input_features": torch.randn(2, 8, 32), "labels": tokens(4)}


def image_text_pairs():
    return {"input_ids": tokens(), "pixel_values": pixels(), "return_loss": True}


def captions():
    return {**text(), "pixel_values": pixels()}


def text_after_an_image():
    ids = torch.cat([torch.full((2, PATCHES), IMAGE_TOKEN), tokens()], dim=1)
    return {"input_ids": ids, "labels": ids, "pixel_values": pixels()}


LAYERS = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXT = {**LAYERS, **TOKENS, "max_position_embeddings": 32}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {**DECODER, "num_experts_per_tok": 2}
VISION = {**LAYERS, "image_size": IMAGE_SIZE, "patch_size": 16}
T5 = {**TOKENS, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
TWO_STACKS = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
}
BART = {**TWO_STACKS, **TOKENS, "max_position_embeddings": 32, "decoder_start_token_id": 1}
MAMBA = {**TOKENS, "hidden_size": 16, "num_hidden_layers": 2, "state_size": 4}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
DETR = {
    **TWO_STACKS,
    "num_queries": 4,
    "num_labels": 2,
    "backbone_config": {"model_type": "resnet", **RESNET, "out_features": ["stage2"]},
}
SPEECH = {
    **LAYERS,
    **TOKENS,
    "conv_dim": [8, 8],
    "conv_kernel": [8, 4],
    "conv_stride": [4, 4],
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}


def build(class_name, draw_inputs, settings):
    kind = getattr(need("transformers"), class_name)
    # A configuration may change the dictionaries that it is given, and members share them.
    config = kind.config_class(**copy.deepcopy(settings))
    model = training.as_if_pretrained(kind(config))
    return training.adamw_job(model, lambda model: model(**draw_inputs()).loss)


def member(class_name, draw_inputs, settings, **more_settings):
    builder = partial(build, class_name, draw_inputs, settings | more_settings)
    return Member(f"transformers/{class_name}", builder, quick=class_name in QUICK)


DECODERS = [
    member("BloomForCausalLM", text, TOKENS, hidden_size=16, n_layer=2, n_head=2),
    member("FalconForCausalLM", text, TEXT),
    member("Gemma2ForCausalLM", text, DECODER),
    member("GPT2LMHeadModel", text, TOKENS, n_embd=16, n_layer=2, n_head=2, n_positions=32),
    member("GPTNeoXForCausalLM", text, TEXT),
    member("LlamaForCausalLM", text, DECODER, tie_word_embeddings=True),
    member("MistralForCausalLM", text, DECODER),
    member("OPTForCausalLM", text, TEXT, ffn_dim=32, word_embed_proj_dim=8),
    member("Phi3ForCausalLM", text, DECODER),
    member("Qwen3ForCausalLM", text, DECODER),
]
ENCODERS = [
    member("AlbertForMaskedLM", text, TEXT, embedding_size=8),
    member("BertForMaskedLM", text, TEXT),
    member("DebertaV2ForMaskedLM", text, TEXT, relative_attention=True),
    member("ModernBertForMaskedLM", text, TEXT, cls_token_id=1, sep_token_id=2),
    member("RobertaForMaskedLM", text, TEXT),
]
ENCODER_DECODERS = [
    member("BartForConditionalGeneration", text, BART),
    member("MarianMTModel", text, BART),
    member("PegasusForConditionalGeneration", text, BART),
    member("T5ForConditionalGeneration", text, T5),
]
MIXTURES_OF_EXPERTS = [
    member("GptOssForCausalLM", text, EXPERTS, num_local_experts=4),
    member("MixtralForCausalLM", text, EXPERTS, num_local_experts=4),
    member("OlmoeForCausalLM", text, EXPERTS, num_experts=4),
    member("Qwen3MoeForCausalLM", text, EXPERTS, num_experts=4, moe_intermediate_size=16),
]
STATE_SPACE_AND_RECURRENT = [
    member("FalconMambaForCausalLM", text, MAMBA),
    member("MambaForCausalLM", text, MAMBA),
    member("Mamba2ForCausalLM", text, MAMBA, num_heads=4, head_dim=8, n_groups=1, chunk_size=4),
    member("RwkvForCausalLM", text, TOKENS, hidden_size=16, num_hidden_layers=2, context_length=32, use_cache=False),
]
VISION_MODELS = [
    member("BeitForImageClassification", images, VISION, use_relative_position_bias=True),
    member("ConvNextForImageClassification", images, {}, num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]),
    member("MobileNetV2ForImageClassification", images, {}, depth_multiplier=0.1, finegrained_output=False),
    member("ResNetForImageClassification", images, RESNET),
    member(
        "SwinForImageClassification",
        images,
        {},
        image_size=32,
        embed_dim=8,
        depths=[1, 1],
        num_heads=[1, 2],
        window_size=2,
    ),
    member("ViTForImageClassification", images, VISION),
    member(
        "ViTMAEForPreTraining",
        unlabelled_images,
        VISION,
        decoder_hidden_size=16,
        decoder_num_hidden_layers=1,
        decoder_num_attention_heads=2,
        decoder_intermediate_size=32,
    ),
]
# All but Whisper have a weight-normalised convolution.
AUDIO_MODELS = [
    member("HubertForCTC", waveforms, SPEECH),
    member("UniSpeechSatForCTC", waveforms, SPEECH),
    member("Wav2Vec2ConformerForCTC", waveforms, SPEECH, conv_depthwise_kernel_size=3),
    member("Wav2Vec2ForCTC", waveforms, SPEECH),
    member("WavLMForCTC", waveforms, SPEECH),
    member(
        "WhisperForConditionalGeneration",
        spectrograms,
        TWO_STACKS | TOKENS,
        num_mel_bins=8,
        max_source_positions=16,
        decoder_start_token_id=1,
    ),
]
# Their backbones' batch norms are frozen: buffers alone, with a load hook of their own.
DETECTORS = [
    member("ConditionalDetrForObjectDetection", boxes, DETR),
    member("DeformableDetrForObjectDetection", boxes, DETR, num_feature_levels=1),
    member("DetrForObjectDetection", boxes, DETR),
    member("TableTransformerForObjectDetection", boxes, DETR),
]
TWO_TOWERS = {"text_config": TEXT, "vision_config": VISION}
LLAVA = {
    "text_config": {"model_type": "llama", **DECODER},
    "vision_config": {"model_type": "clip_vision_model", **VISION},
}
MULTIMODAL_MODELS = [
    member("BlipForConditionalGeneration", captions, TWO_TOWERS),
    member("CLIPModel", image_text_pairs, TWO_TOWERS, projection_dim=8),
    member("LlavaForConditionalGeneration", text_after_an_image, LLAVA, image_token_index=IMAGE_TOKEN),
    member("SiglipModel", image_text_pairs, TWO_TOWERS),
]
MEMBERS = [
    *DECODERS,
    *ENCODERS,
    *ENCODER_DECODERS,
    *MIXTURES_OF_EXPERTS,
    *STATE_SPACE_AND_RECURRENT,
    *VISION_MODELS,
    *AUDIO_MODELS,
    *DETECTORS,
    *MULTIMODAL_MODELS,
]


@each_source
@each_member(MEMBERS)
def test_resumes_exactly(member, source, tmp_path):
    check_resume(member, source, tmp_path)
