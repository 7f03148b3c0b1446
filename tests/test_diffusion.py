"""Test Diffusers' denoisers as models, against Diffusers' own loop and published sizes."""

import pytest
import torch

from photofinish import InputError, ModelRequest, registry
from photofinish.quality.check import judge
from photofinish.request import Origin
from photofinish.runs.export import export

diffusers = pytest.importorskip("diffusers")

UNET = {"sample_size": 8, "block_out_channels": (8, 8), "norm_num_groups": 4, "layers_per_block": 1}
CROSS = UNET | {
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    "cross_attention_dim": 8,
    "attention_head_dim": 2,
}
PLAIN = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
XL = {"addition_embed_type": "text_time", "addition_time_embed_dim": 2}
BLOCKS = {"sample_size": 8, "num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 8}
SD3 = {"joint_attention_dim": 8, "caption_projection_dim": 16, "pooled_projection_dim": 8}
SIZED = {"num_attention_heads": 3, "use_additional_conditions": True}
KINDS = {
    "pixels": ("UNet2DModel", UNET | PLAIN),
    "sd": ("UNet2DConditionModel", CROSS),
    "sdxl": ("UNet2DConditionModel", CROSS | XL | {"projection_class_embeddings_input_dim": 20}),
    "dit": ("DiTTransformer2DModel", BLOCKS | {"out_channels": 8}),
    "pixart": (
        "PixArtTransformer2DModel",
        BLOCKS | {"cross_attention_dim": 16, "caption_channels": 8},
    ),
    "pixart-1024": (
        "PixArtTransformer2DModel",
        BLOCKS | SIZED | {"cross_attention_dim": 24, "caption_channels": 8},
    ),
    "sd3": ("SD3Transformer2DModel", BLOCKS | SD3),
}


def saved(kind, folder, scheduler=None):
    """Save a tiny denoiser, alone or with a scheduler as a pipeline does."""
    torch.manual_seed(0)
    network = getattr(diffusers, KINDS[kind][0])(**KINDS[kind][1]).eval()
    if scheduler:
        diffusers.DDPMPipeline(network, scheduler).save_pretrained(folder)
    else:
        network.save_pretrained(folder)
    return network


def build(name, **options):
    return registry.find_model(str(name))[1].build(ModelRequest(name=str(name), **options))


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_each_kind_of_denoiser_takes_its_examples_and_gives_a_sample(kind, tmp_path):
    saved(kind, tmp_path)
    for steps in (None, 2):
        model = build(tmp_path, steps=steps)
        inputs = model.preprocess([model.examples.items[index] for index in range(3)])
        outputs = model.module(**inputs) if steps else [model.module(**inputs)]
        assert {each.shape for each in outputs} == {inputs["sample"].shape}
        assert ("timestep" in inputs) == (steps is None)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("DDIMScheduler", {"clip_sample": False, "beta_schedule": "scaled_linear"}),
        ("DDIMScheduler", {"clip_sample": False, "prediction_type": "v_prediction"}),
        ("FlowMatchEulerDiscreteScheduler", {"shift": 3.0}),
    ],
)
@torch.no_grad()
def test_steps_give_what_the_checkpoints_own_scheduler_does(name, settings, tmp_path):
    scheduler = getattr(diffusers, name)(**settings)
    network, noise = saved("sd", tmp_path, scheduler), torch.randn(2, 4, 8, 8)
    prompt, sample = {"encoder_hidden_states": torch.randn(2, 77, 8)}, noise
    scheduler.set_timesteps(5)
    for time in scheduler.timesteps:
        sample = scheduler.step(network(sample, time, **prompt).sample, time, sample).prev_sample
    found, _ = build(f"diffusers:{tmp_path}", steps=5).module(noise, **prompt)
    torch.testing.assert_close(found, sample, rtol=1e-4, atol=1e-3)


@torch.no_grad()
def test_the_noise_that_passes_through_the_steps_does_not_hide_a_dead_network(tmp_path):
    saved("sd", tmp_path)
    module = build(tmp_path, steps=4).module
    inputs = {"sample": torch.randn(8, 4, 8, 8), "encoder_hidden_states": torch.randn(8, 77, 8)}
    right = [each.numpy() for each in module(**inputs)]
    for weight in module.network.conv_out.parameters():
        weight.zero_()
    dead = [each.numpy() for each in module(**inputs)]
    _, fault = judge(dead, right, right, scored=8, labels=None, arithmetic="int8", classifies=False)
    assert "past the int8 limit" in fault


@pytest.mark.parametrize(("name", "millions"), [("sd15", 859.5), ("dit", 749.8)])
def test_the_built_in_shapes_have_the_parameters_of_their_checkpoints(name, millions):
    with torch.device("meta"):
        module = build(name, random_weights=True).module
    assert round(sum(each.numel() for each in module.parameters()) / 1e6, 1) == millions


def test_a_denoiser_is_run_exported_trained_and_estimated(measure, estimated, server, tmp_path):
    saved("dit", folder := tmp_path / "dit")
    out, variants = tmp_path / "run.json", ("torchscript-fp32", "faulty-constant")
    found = measure(str(folder), *variants, steps=2, examples=8, out=out)
    assert [(row.status, row.params["steps"]) for row in found.rows] == [
        (status, 2) for status in ("ok", "ok", "wrong")
    ]
    checked = export(
        found.rows[0], Origin(results=found, path=out), tmp_path / "out", False, server
    )
    assert checked["error_from_row"] == 0
    trained = measure(str(folder), "eager-fp32", scenario="training", advice=False)
    assert trained.rows[0].status == "ok"
    (once,), (thrice,) = (estimated(str(folder), steps=steps) for steps in (1, 3))
    assert thrice.estimate.roofline_ms == pytest.approx(3 * once.estimate.roofline_ms, rel=0.1)


@pytest.mark.parametrize("model", ["cnn", "gpt2"])
def test_steps_are_refused_for_any_other_model(measure, model):
    with pytest.raises(InputError, match="--steps is for the denoiser"):
        measure(model, steps=2, random_weights=True)


def test_a_denoiser_with_unknown_inputs_is_refused_with_a_way_out(tmp_path):
    (tmp_path / "config.json").write_text('{"_diffusers_version": "0", "_class_name": "Other"}')
    with pytest.raises(InputError, match=r"inputs of Other are not known.*FILE\.py:FUNCTION"):
        build(tmp_path)
