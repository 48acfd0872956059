"""Toy checkpoints with vision towers, as transformers writes them, and pictures for them."""

import base64
import copy
import io

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil

from lora_kit_diffusion_gemma import DIFFUSION_GEMMA
from support import base, perturb

# Like SmolVLM's first one, it leaves out a message that is a string.
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}:{{ '' if m.content[0].type == 'image' else ' ' }}"
    "{% for part in m.content %}{{ 'TOKEN' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>"
    "{% endfor %}{{ '<|im_start|>assistant:' if add_generation_prompt }}"
)
_TAKING_STRINGS = _TEMPLATE.replace("{% for part", "{{ m.content if m.content is string }}{% for part").replace(
    "in m.content %}", "in m.content if part is mapping %}"
)


def picture(seed, size=(40, 24)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8))


def file_bytes(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(file_bytes(image)).decode()


def asking(*images, text="what is it"):
    return [{"role": "user", "content": [*({"type": "image", "image": each} for each in images), _text(text)]}]


def _text(text):
    return {"type": "text", "text": text}


def _tokenizer(tokens, template):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(base("nemotron"))
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.chat_template = template.replace("TOKEN", tokens[0])
    return tokenizer


def _save(path, module, *others):
    perturb(module.state_dict(keep_vars=True).values())
    for each in (module, *others):
        each.save_pretrained(path)
    return path


def write_gemma(path):
    """Its window is 6 tokens, and an image has up to 70."""
    torch.manual_seed(0)
    tokenizer = _tokenizer(["<|image|>", "<|image>", "<image|>"], _TAKING_STRINGS)
    text = copy.deepcopy(DIFFUSION_GEMMA.toy_config["text_config"])
    text |= {"sliding_window": 6, "vocab_size": len(tokenizer), "use_bidirectional_attention": "vision"}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "position_embedding_size": 256}
    vision |= {"model_type": "gemma4_vision", "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    config = transformers.DiffusionGemmaConfig(
        text_config=text,
        vision_config=vision | {"patch_size": 2, "pooling_kernel_size": 2, "standardize": True},
        canvas_length=4,
        image_token_id=tokenizer.convert_tokens_to_ids("<|image|>"),
    )
    processor = transformers.Gemma4ImageProcessorPil(patch_size=2, pooling_kernel_size=2, max_soft_tokens=70)
    return _save(path, transformers.DiffusionGemmaForBlockDiffusion(config), tokenizer, processor)


def write_smolvlm(path, name="Idefics3"):
    """An image is up to four tiles and the whole, of 4 tokens each."""
    torch.manual_seed(0)
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer = _tokenizer(["<image>", "<fake_token_around_image>", "<global-img>", *tiles], _TEMPLATE)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = getattr(transformers, f"{name}Config")(
        text_config=sizes | {"model_type": "llama", "vocab_size": len(tokenizer), "num_key_value_heads": 2},
        vision_config=sizes | {"num_hidden_layers": 3, "image_size": 16, "patch_size": 4},
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    edges = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    processor = {"Idefics3": Idefics3ImageProcessorPil, "SmolVLM": SmolVLMImageProcessorPil}[name](**edges)
    return _save(path, getattr(transformers, f"{name}ForConditionalGeneration")(config), tokenizer, processor)


def their_gemma(folder):
    kind = transformers.DiffusionGemmaForBlockDiffusion
    return kind.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager").eval()
