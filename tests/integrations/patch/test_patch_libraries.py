"""Tiny seeded models of diffusers, timm and transformers, unchanged, under foveal.patch()."""

import pytest
import torch

import foveal
from harness.patching import assert_near, check_served, devices, with_gradients

# Each gives a model, its arguments, and the number of calls of attention in a forward pass. The libraries are slow to
# import, so only a process that runs their tests does.


def unet():
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        block_out_channels=(16, 32),
        down_block_types=("AttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=12,
        attention_head_dim=2,
    )
    text = {"encoder_hidden_states": torch.randn(2, 7, 12), "encoder_attention_mask": torch.ones(2, 7).tril(4)}
    return model, {"sample": torch.randn(2, 4, 8, 8), "timestep": torch.tensor([3, 500]), **text}, 3


def flux():
    from diffusers import FluxTransformer2DModel

    sizes = {"joint_attention_dim": 12, "pooled_projection_dim": 8, "axes_dims_rope": (4, 6, 6)}
    model = FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, attention_head_dim=16, num_attention_heads=2, **sizes
    )
    text = {"encoder_hidden_states": torch.randn(2, 7, 12), "pooled_projections": torch.randn(2, 8)}
    places = {"img_ids": torch.rand(20, 3) * 8, "txt_ids": torch.zeros(7, 3)}
    return model, {"hidden_states": torch.randn(2, 20, 4), "timestep": torch.rand(2), **text, **places}, 2


def wan():
    from diffusers import WanTransformer3DModel

    sizes = {"text_dim": 12, "freq_dim": 8, "ffn_dim": 32, "rope_max_seq_len": 16}
    model = WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=24, in_channels=4, out_channels=4, num_layers=1, **sizes
    )
    video = {"hidden_states": torch.randn(1, 4, 2, 8, 8), "timestep": torch.tensor([500])}
    return model, {**video, "encoder_hidden_states": torch.randn(1, 7, 12)}, 2


def wan_vae():
    from diffusers import AutoencoderKLWan

    model = AutoencoderKLWan(base_dim=6, z_dim=4, dim_mult=[1, 1, 1, 4], num_res_blocks=1)
    return model, {"sample": torch.randn(1, 3, 5, 16, 16)}, 4  # Each half attends for each of two latent frames.


def vit():
    from timm.models import VisionTransformer

    return (
        VisionTransformer(16, 4, num_classes=5, embed_dim=32, depth=2, num_heads=2),
        {"x": torch.randn(2, 3, 16, 16)},
        2,
    )


def swin():
    """Its masks are learnt biases, plus the shifted windows' own."""
    from timm.models import SwinTransformer

    model = SwinTransformer(
        32, 4, num_classes=5, embed_dim=16, depths=(2,), num_heads=(2,), window_size=4, drop_path_rate=0
    )
    for block in model.layers[0].blocks:
        block.attn.fused_attn = True  # timm's default for it depends on the environment.
    return model, {"x": torch.randn(2, 3, 32, 32)}, 2


def text_model(kind, **options):
    from transformers import AutoConfig, AutoModel

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = AutoModel.from_config(AutoConfig.for_model(kind, vocab_size=50, initializer_range=0.3, **sizes, **options))
    return model, {"input_ids": torch.randint(50, (2, 12)), "attention_mask": torch.ones(2, 12).tril(10).long()}, 2


def bert():
    return text_model("bert", hidden_dropout_prob=0, attention_probs_dropout_prob=0)


def llama():
    return text_model("llama", num_key_value_heads=2, use_cache=False)


def prepared(make, device, training):
    """The model, a function that runs it or its compiled form, and the number of calls."""
    model, inputs, calls = make()
    model.to(device).train(training)

    def run(function):
        with torch.set_grad_enabled(training), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            out = function(**{name: x.to(device) for name, x in inputs.items()})
            out = out if isinstance(out, torch.Tensor) else out[0]
            return with_gradients(out, model.parameters()) if training else out

    return model, run, calls


@devices
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("make", [unet, flux, wan, wan_vae, vit, swin, bert, llama])
def test_a_model(device, make, training):
    model, run, calls = prepared(make, device, training)
    check_served(lambda: run(model), calls, tolerance=3e-4)


@devices
@pytest.mark.parametrize(("make", "training"), [(unet, False), (flux, False), (wan, True), (vit, True), (bert, False)])
def test_a_compiled_model(device, make, training):
    model, run, calls = prepared(make, device, training)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    check_served(lambda: run(compiled), calls, tolerance=3e-4, expected=run(model))


def test_checkpointing_with_the_backward_pass_after_the_patch():
    model, inputs, calls = wan()
    model.enable_gradient_checkpointing()
    with foveal.patch() as report:
        out = model(**inputs)[0]
    assert report.served == calls
    assert_near(with_gradients(out, model.parameters()), with_gradients(model(**inputs)[0], model.parameters()))


def test_a_whole_pipeline():
    from diffusers import FlowMatchEulerDiscreteScheduler, WanPipeline

    vae = wan_vae()[0]
    vae.register_to_config(latents_mean=[0.0] * 4, latents_std=[1.0] * 4)
    parts = {"transformer": wan()[0], "vae": vae, "scheduler": FlowMatchEulerDiscreteScheduler()}
    pipeline, prompt, noise = WanPipeline(None, None, **parts), torch.randn(1, 7, 12), torch.randn(1, 4, 2, 4, 4)
    pipeline.set_progress_bar_config(disable=True)
    options = {"height": 32, "width": 32, "num_frames": 5, "num_inference_steps": 2, "guidance_scale": 1}
    check_served(lambda: pipeline(prompt_embeds=prompt, latents=noise, output_type="pt", **options).frames, 6)
