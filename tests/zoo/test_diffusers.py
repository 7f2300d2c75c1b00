"""Tiny random configurations of diffusers' UNets, autoencoders and transformers, each trained with AdamW."""

from functools import partial

import pytest
from support import need

from zoo import training
from zoo.harness import Member, check_resume, each_member, each_source

torch = need("torch")

pytestmark = pytest.mark.usefixtures("offline")

QUICK = {"UNet2DConditionModel"}


def images():
    return {"sample": torch.randn(2, 3, 8, 8)}


def images_to_sample_from():
    return {**images(), "sample_posterior": True}


def waveforms():
    return {"sample": torch.randn(2, 2, 32)}


def timesteps():
    return torch.randint(1000, (2,))


def prompts():
    return torch.randn(2, 4, 8)


def noisy_images():
    return {**images(), "timestep": timesteps()}


def prompted_images():
    return {**noisy_images(), "encoder_hidden_states": prompts()}


def latents():
    return {"hidden_states": torch.randn(2, 4, 8, 8), "timestep": timesteps()}


def labelled_latents():
    return {**latents(), "class_labels": torch.randint(4, (2,))}


def prompted_latents():
    return {**latents(), "encoder_hidden_states": prompts()}


def pooled_latents():
    return {**prompted_latents(), "pooled_projections": torch.randn(2, 8)}


def packed_latents():
    positions = {"img_ids": torch.rand(6, 3), "txt_ids": torch.zeros(4, 3)}
    return {**pooled_latents(), **positions, "hidden_states": torch.randn(2, 6, 4), "timestep": torch.rand(2)}


BLOCKS = {
    "in_channels": 3,
    "out_channels": 3,
    "block_out_channels": (8, 16),
    "norm_num_groups": 4,
    "layers_per_block": 1,
}
UNET = {
    **BLOCKS,
    "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
    "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
}
PROMPTED_UNET = {
    **BLOCKS,
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    "cross_attention_dim": 8,
    "attention_head_dim": 2,
}
AUTOENCODER = {**BLOCKS, "down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
# Its convolutions use torch's older weight norm, which keeps the computed weight as a plain attribute.
OOBLECK = {
    "encoder_hidden_size": 4,
    "downsampling_ratios": [2, 2],
    "channel_multiples": [1, 2],
    "decoder_channels": 4,
    "decoder_input_channels": 2,
}
TRANSFORMER = {"in_channels": 4, "num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 8}
PATCHED = {**TRANSFORMER, "sample_size": 8, "patch_size": 2}
JOINT = {"joint_attention_dim": 8, "pooled_projection_dim": 8}


def build(class_name, draw_inputs, settings):
    model = training.as_if_pretrained(getattr(need("diffusers"), class_name)(**settings))

    def compute_loss(model):
        prediction = model(**draw_inputs()).sample
        return (prediction - torch.randn_like(prediction)).square().mean()

    return training.adamw_job(model, compute_loss)


def member(class_name, draw_inputs, settings, **more_settings):
    builder = partial(build, class_name, draw_inputs, settings | more_settings)
    return Member(f"diffusers/{class_name}", builder, quick=class_name in QUICK)


MEMBERS = [
    # The Fourier features are a frozen random parameter.
    member("UNet2DModel", noisy_images, UNET, time_embedding_type="fourier", dropout=0.1),
    member("UNet2DConditionModel", prompted_images, PROMPTED_UNET),
    member("AutoencoderKL", images_to_sample_from, AUTOENCODER),
    member("AutoencoderOobleck", waveforms, OOBLECK),
    member("VQModel", images, AUTOENCODER, num_vq_embeddings=16),
    member("DiTTransformer2DModel", labelled_latents, PATCHED, num_embeds_ada_norm=4),
    member(
        "FluxTransformer2DModel", packed_latents, TRANSFORMER | JOINT, num_single_layers=1, axes_dims_rope=(2, 2, 4)
    ),
    member("PixArtTransformer2DModel", prompted_latents, PATCHED, caption_channels=8, cross_attention_dim=16),
    member("SD3Transformer2DModel", pooled_latents, PATCHED | JOINT, caption_projection_dim=16, pos_embed_max_size=8),
]


@each_source
@each_member(MEMBERS)
def test_resumes_exactly(member, source, tmp_path):
    check_resume(member, source, tmp_path)
