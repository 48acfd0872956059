"""Models with images in their prompts, against transformers' own."""

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

import lora_kit
from images.seeing_toys import asking, picture, their_gemma, write_smolvlm
from lora_kit import LoraKitError
from lora_kit.layers import open_blocks
from lora_kit.objectives import Example
from lora_kit_diffusion_gemma.canvas_loss import CanvasLoss
from lora_kit_diffusion_gemma.options import CanvasOptions
from support import close, gradients, load, randomize, training_step

TWO = picture(1), picture(2, (10, 30))
CHAT = [{"role": "user", "content": [*asking(TWO[0], text="is this one")[0]["content"], *asking(TWO[1])[0]["content"]]}]


def gemma_pass(module, folder, model, ids, canvas):
    """The logits of the clean text, and of the canvas."""
    seen = transformers.Gemma4ImageProcessorPil.from_pretrained(folder)(list(TWO), return_tensors="pt")
    ids = torch.tensor(model.chat.vocabulary.plain(ids))[None]
    kinds, places = (ids == module.config.image_token_id).long(), torch.arange(ids.shape[1])[None]
    # As `generate` does. The forward of transformers 5.17 makes these masks and drops them.
    masks = module.get_encoder().create_masks_for_generate(
        module.config, ids[..., None].float(), None, None, places, kinds
    )
    output = module(
        input_ids=ids,
        attention_mask=masks,
        decoder_input_ids=torch.tensor(canvas)[None],
        mm_token_type_ids=kinds,
        pixel_values=seen["pixel_values"],
        image_position_ids=seen["image_position_ids"],
    )
    return 30 * (module.lm_head(output.encoder_last_hidden_state[0]) / 30).tanh(), output.logits[0]


@torch.no_grad()
def test_gemmas_logits_with_a_cache_and_without(gemma):
    model, canvas = load(gemma), np.array([9, 200, 31, 77])
    at = len(ids := np.array(model.chat.encode(CHAT)))
    wanted = gemma_pass(their_gemma(gemma), gemma, model, ids, canvas)
    whole = open_blocks(ids, {at: canvas}, clean_rows=np.arange(at), open_rows=at + np.arange(4))
    close(model.head(model.states([model.segment([5, 6, 7], []), whole])).split([at, 4]), wanted)
    between = int(np.flatnonzero(np.diff(ids >= model.vocabulary_size))[1]) + 3  # after the first image
    cache = lora_kit.layers.KeyValueCache(at + 4)
    model.states([model.segment(ids[:between])], cache)
    rest = open_blocks(ids, {at: canvas}, open_rows=at + np.arange(4), cached=between)
    close(model.head(model.states([rest], cache)), wanted[1])


def test_gemmas_loss_and_gradients(gemma, tmp_path):
    model = load(gemma)
    model.add_adapter(rank=2)
    randomize(model).save_adapter(tmp_path / "adapter")
    module = peft.PeftModel.from_pretrained(their_gemma(gemma), tmp_path / "adapter", is_trainable=True).eval()
    prompt = model.chat.encode(CHAT)
    one = Example(np.array(prompt), np.zeros(len(prompt), bool)).extended([40, 41, 42, model.chat.end_id], True)
    objective, step = CanvasLoss(CanvasOptions(self_conditioning=0)), training_step(model, [one])
    canvas, ids = objective.draw(model, one, step.rng(0)).canvas, torch.tensor(one.ids)
    is_text = ids[1:] < model.vocabulary_size
    following = gemma_pass(module, gemma, model, one.ids[:-1], canvas)[0][is_text]
    wanted = F.cross_entropy(gemma_pass(module, gemma, model, prompt, canvas)[1], ids[-4:])
    (wanted := wanted + F.cross_entropy(following, ids[1:][is_text])).backward()
    grads = {name.replace(".default", ""): p.grad for name, p in module.base_model.model.named_parameters()}
    twin = {key: key.replace("model.decoder", "model.encoder.language_model") for key in model.adapter_parameters()}
    for _ in range(2):
        loss = objective.run(model, step)["loss"]
        close(loss.total / loss.count, wanted)
        close(gradients(model), {key: grads[key] + grads[other] for key, other in twin.items()})
        model.enable_checkpointing()


def their_smolvlm(folder, chat, images, per_tile, **options):
    """Their processor's ids, and their model with its inputs."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    image_processor = Idefics3ImageProcessorPil.from_pretrained(folder, **options)
    processor = transformers.Idefics3Processor(image_processor, tokenizer, image_seq_len=per_tile)
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    inputs = processor(text=text, images=[list(images)], return_tensors="pt", add_special_tokens=False)
    inputs.pop("token_type_ids", None)
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval(), inputs


@pytest.mark.parametrize(("name", "splits"), [("Idefics3", True), ("Idefics3", False), ("SmolVLM", True)])
@torch.no_grad()
def test_smolvlms_tokens_logits_and_answers(name, splits, tmp_path):
    folder, options = write_smolvlm(tmp_path, name), {"do_image_splitting": splits}
    model, (module, inputs) = load(folder, processor_options=options), their_smolvlm(folder, CHAT, TWO, 4, **options)
    ids = model.chat.encode(CHAT)
    assert model.backbone.name == "causal-lm" and model.chat.vocabulary.plain(ids) == inputs["input_ids"][0].tolist()
    close(model.logits([ids])[0], module(**inputs).logits[0])
    wanted = module.generate(**inputs, max_new_tokens=8, do_sample=False)[0, len(ids) :].tolist()
    assert model.generate_ids([ids], max_new_tokens=8) == [wanted]
    assert model.generate_ids([ids], max_new_tokens=8, drafter="lookup") == [wanted]


@pytest.mark.real
@torch.no_grad()
def test_the_real_smolvlm():
    name, options = "HuggingFaceTB/SmolVLM-256M-Instruct", {"size": {"longest_edge": 1024}}
    chat, model = asking(image := picture(3, (200, 90))), load(name, processor_options=options)
    module, inputs = their_smolvlm(model.source.weights_folder(), chat, [image], 64, **options)
    ids = model.chat.encode(chat)
    assert model.chat.vocabulary.plain(ids) == inputs["input_ids"][0].tolist() and len(ids) > 3 * 64
    close(model.logits([ids])[0], module(**inputs).logits[0], 1e-3)


def test_peft_takes_the_adapter_whose_layers_are_the_language_models(smolvlm, tmp_path):
    model = load(smolvlm)
    with pytest.raises(LoraKitError, match="Layer 2 is out of range"):
        model.add_adapter(layers="2")  # which the tower has
    model.add_adapter(layers="1", rank=2)
    assert all("text_model.layers.1." in key for key in model.adapter_tensors())
    randomize(model).save_adapter(tmp_path / "adapter")
    module, inputs = their_smolvlm(smolvlm, CHAT, TWO, 4)
    wanted = peft.PeftModel.from_pretrained(module, tmp_path / "adapter")(**inputs).logits[0]
    close(model.logits([model.chat.encode(CHAT)])[0], wanted)


@pytest.mark.parametrize("backbone", ["diffusion-gemma", "causal-lm", "block-diffusion", "causal-diffusion"])
def test_only_prompts_with_the_same_image_share_keys(backbone, gemma, smolvlm):
    model = load(gemma if "gemma" in backbone else smolvlm, backbone=backbone)
    engine, options = lora_kit.Engine(model), {"max_new_tokens": 8, "steps": 2 if "gemma" in backbone else None}

    def run(seed):
        made = engine.add(asking(picture(seed)), **options)
        engine._admit()
        reused = len(made.decoder.cached_ids)
        list(engine.run())
        return made.ids, reused

    (first, _), (again, reused), (other, shared) = run(1), run(1), run(2)
    start = int((np.array(model.chat.encode(asking(picture(1)))) >= model.vocabulary_size).argmax())
    assert first == again and shared <= start < reused
    assert [other] == model.generate_ids([model.chat.encode(asking(picture(2)))], **options)


def test_ids_of_images_that_were_never_read_or_were_rounded_are_refused(smolvlm):
    model = load(smolvlm)
    ids = np.array(model.chat.encode(CHAT))
    with pytest.raises(LoraKitError, match="has not read"):
        model.logits([np.where(ids > 10**6, ids + 2**20, ids)])
    with pytest.raises(LoraKitError, match="as floats"):
        segment = model.segment(ids)
        model.states([lora_kit.layers.Segment(ids.astype(float), segment.positions, segment.rows, segment.spans)])
    with pytest.raises(LoraKitError, match="must lie in"):
        load("llada").logits([ids])


def test_processor_options_are_checked(smolvlm):
    with pytest.raises(LoraKitError, match="Did you mean 'do_image_splitting'"):
        load(smolvlm, processor_options="image_splitting=false")
    with pytest.raises(LoraKitError, match="--processor-options"):
        load(smolvlm, processor_options="size=large")
    with pytest.raises(LoraKitError, match="no installed plugin reads them"):
        load("llada", processor_options="size=1")
