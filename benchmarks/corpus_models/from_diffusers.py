import diffusers
import torch
from torch import nn, randint, randn

from corpus_models import padding_mask

_BLOCKS = {"block_out_channels": (8, 8), "norm_num_groups": 2, "layers_per_block": 1}
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1}


def _steps(batch):
    return randint(1, 1000, (batch,))


class _Noising(nn.Module):
    def __init__(self, scheduler):
        super().__init__()
        self.scheduler = scheduler

    def forward(self, sample, noise, timesteps):
        return self.scheduler.add_noise(sample, noise, timesteps)


class _Scaling(_Noising):
    def forward(self, sample, noise, timesteps):
        return self.scheduler.scale_noise(sample, timesteps, noise)


class _Denoising(_Noising):
    def forward(self, sample, noise, timestep):
        return self.scheduler.step(noise, timestep, sample, return_dict=False)[0]


def _with_scheduler(wrapper, scheduler):
    scheduler.set_timesteps(4)

    def inputs(batch, length):
        places = randint(4, () if wrapper is _Denoising else (batch,))
        return randn(batch, 2, length, length), randn(batch, 2, length, length), scheduler.timesteps[places]

    return wrapper(scheduler), inputs


def ddim_step():
    return _with_scheduler(_Denoising, diffusers.DDIMScheduler())


def ddim_thresholding():
    return _with_scheduler(_Denoising, diffusers.DDIMScheduler(thresholding=True, sample_max_value=2.0))


def ddim_inverse_step():
    return _with_scheduler(_Denoising, diffusers.DDIMInverseScheduler())


def ddpm_step():
    return _with_scheduler(_Denoising, diffusers.DDPMScheduler())


def ddpm_add_noise():
    return _with_scheduler(_Noising, diffusers.DDPMScheduler())


def euler_add_noise():
    return _with_scheduler(_Noising, diffusers.EulerDiscreteScheduler())


def dpm_solver_add_noise():
    return _with_scheduler(_Noising, diffusers.DPMSolverMultistepScheduler())


def flow_match_scale_noise():
    return _with_scheduler(_Scaling, diffusers.FlowMatchEulerDiscreteScheduler())


def unet_2d():
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    return diffusers.UNet2DModel(**_BLOCKS, **blocks), lambda b, n: (randn(b, 3, n, n), _steps(b))


def unet_2d_condition():
    blocks = {
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    }
    model = diffusers.UNet2DConditionModel(**_BLOCKS, **blocks, cross_attention_dim=8, attention_head_dim=2)
    return model, lambda b, n: (randn(b, 4, n + n // 12, n), _steps(b), randn(b, n, 8))


def qwen_image():
    sizes = {"in_channels": 16, "out_channels": 4, "joint_attention_dim": 8, "axes_dims_rope": (4, 2, 2)}
    return diffusers.QwenImageTransformer2DModel(**_HEADS, **sizes), lambda b, n: {
        "hidden_states": randn(b, 4, 16),
        "encoder_hidden_states": randn(b, n, 8),
        "encoder_hidden_states_mask": padding_mask(b, n),
        "timestep": torch.rand(b),
        "img_shapes": [[(1, 2, 2)]],
    }


def lumina2():
    sizes = {"hidden_size": 24, "num_attention_heads": 3, "num_kv_heads": 1, "multiple_of": 2, "cap_feat_dim": 8}
    rope = {"axes_dim_rope": (4, 2, 2), "axes_lens": (32, 16, 16)}
    model = diffusers.Lumina2Transformer2DModel(in_channels=4, num_layers=1, num_refiner_layers=1, **sizes, **rope)
    return model, lambda b, n: (randn(b, 4, n, n), torch.rand(b), randn(b, n, 8), padding_mask(b, n))


def hunyuan_video():
    sizes = {"in_channels": 4, "out_channels": 4, "text_embed_dim": 8, "pooled_projection_dim": 8}
    layers = {"num_single_layers": 1, "num_refiner_layers": 1, "rope_axes_dim": (4, 2, 2), "guidance_embeds": False}
    model = diffusers.HunyuanVideoTransformer3DModel(**_HEADS, **sizes, **layers)
    return model, lambda b, n: (randn(b, 4, 1, n, n), _steps(b), randn(b, n, 8), padding_mask(b, n), randn(b, 8))


def mochi():
    sizes = {"pooled_projection_dim": 8, "in_channels": 4, "text_embed_dim": 16, "time_embed_dim": 4}
    model = diffusers.MochiTransformer3DModel(**_HEADS | {"num_layers": 2}, **sizes)
    return model, lambda b, n: (randn(b, 4, 2, 4, 4), randn(b, n, 16), _steps(b), padding_mask(b, n))


def hidream():
    sizes = {"patch_size": 2, "in_channels": 4, "caption_channels": [8, 8], "text_emb_dim": 8}
    layers = {"num_single_layers": 1, "llama_layers": (0, 1), "axes_dims_rope": (4, 2, 2), "max_resolution": (8, 8)}
    model = diffusers.HiDreamImageTransformer2DModel(**_HEADS, **sizes, **layers, force_inference_output=False)
    return model, lambda b, n: (randn(b, 4, 8, 8), _steps(b), randn(b, n, 8), randn(2, b, n, 8), randn(b, 8))


def flux():
    sizes = {"in_channels": 4, "joint_attention_dim": 8, "pooled_projection_dim": 8, "axes_dims_rope": (4, 2, 2)}
    model = diffusers.FluxTransformer2DModel(**_HEADS, **sizes, num_single_layers=1)
    return model, lambda b, n: (randn(b, n, 4), randn(b, n, 8), randn(b, 8), _steps(b), randn(n, 3), randn(n, 3))


def pixart():
    sizes = {"sample_size": 8, "cross_attention_dim": 16, "caption_channels": 8, "use_additional_conditions": False}
    model = diffusers.PixArtTransformer2DModel(**_HEADS, **sizes)
    return model, lambda b, n: (randn(b, 4, n, n), randn(b, n, 8), _steps(b))
