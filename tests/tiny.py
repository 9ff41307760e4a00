"""Tiny random hosts with their real processor classes, built offline."""

import copy
import functools
import string

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

import qavit_hf
from qavit_hf.hosts.qwen import QwenImageProcessing
from qavit_hf.hosts.vit_t5 import ViTT5, ViTT5Config, ViTT5Processor

TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
SQUARE = {"image_size": 16, "patch_size": 4}
SIZE = {"height": 16, "width": 16}
WORDS = ["what", "is", "the", "colour", "of", "sign", "red", "blue", "how", "many", "answer", "question"]
SPREAD = {"initializer_range": 0.2}

CHAT = (
    "{% for m in messages %}{{ m.role }}:{% for c in m.content %}{% if c.type == 'image' %}IMAGE{% else %}{{ c.text }}"
    "{% endif %}{% endfor %}END\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def picture(seed=0, size=(40, 30)):
    """Coloured blocks, which survive resizing."""
    blocks = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)


def byte_tokenizer(specials, start=False, **kwargs):
    """Byte-level BPE, as SmolVLM, OPT and Qwen have."""
    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = [("Ġ" + word[:i], word[i]) for word in WORDS for i in range(len(word))]
    merges = list(dict.fromkeys(merges))
    tokens += [left + right for left, right in merges]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    if start:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = hf.TokenizersBackend(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        model_input_names=["input_ids", "attention_mask"],
        **kwargs,
    )
    tokenizer.add_tokens(specials, special_tokens=True)
    return tokenizer


def t5_tokenizer():
    pieces = ["▁", *(f"▁{word}" for word in WORDS), *string.ascii_letters, *string.digits, *"?.,:!'-/>_"]
    vocab = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *((piece, -1.0) for piece in pieces)]
    return hf.T5Tokenizer(vocab=vocab, extra_ids=0)


def bert_tokenizer():
    characters = string.ascii_lowercase + string.digits
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "[DEC]", *WORDS, *characters, *string.punctuation]
    tokens += [f"##{character}" for character in characters]
    return hf.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})


def decoder(tokenizer, **kwargs):
    return {
        "vocab_size": len(tokenizer),
        "hidden_size": 24,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        **SPREAD,
        **kwargs,
    }


def t5_config(tokenizer):
    sizes = {"d_model": 24, "d_kv": 12, "d_ff": 32, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
    return hf.T5Config(vocab_size=len(tokenizer), decoder_start_token_id=0, tie_word_embeddings=False, **sizes)


def give_own_head(t5):
    """Flan-T5's head is not its embedding table, but a T5 built from a config starts tied."""
    t5.lm_head.weight = torch.nn.Parameter(torch.randn_like(t5.lm_head.weight) * 0.3)
    t5.all_tied_weights_keys.pop("lm_head.weight", None)


def idefics3(family="Idefics3"):
    grid = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer = byte_tokenizer(["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *grid])
    tokenizer.eos_token = "<end_of_utterance>"
    images = Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 16})
    template = CHAT.replace("IMAGE", "<image>").replace("END", "<end_of_utterance>")
    processor = hf.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template)
    config = getattr(hf, f"{family}Config")(
        vision_config=TOWER | SQUARE | SPREAD,
        text_config=decoder(tokenizer, model_type="llama", eos_token_id=tokenizer.eos_token_id),
        image_token_id=processor.image_token_id,
        pad_token_id=0,
    )
    return getattr(hf, f"{family}ForConditionalGeneration")(config), processor


def llava(**kwargs):
    tokenizer = byte_tokenizer(["<image>"], start=True)
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=SIZE)
    processor = hf.LlavaProcessor(
        images,
        tokenizer,
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=CHAT.replace("IMAGE", "<image>\n").replace("END", " "),
    )
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**TOWER, **SQUARE),
        text_config=hf.LlamaConfig(**decoder(tokenizer)),
        image_token_index=processor.image_token_id,
        **kwargs,
    )
    return hf.LlavaForConditionalGeneration(config), processor


def blip2(language, instruct=False):
    tokenizer = t5_tokenizer() if language == "t5" else byte_tokenizer([], start=True)
    images = hf.BlipImageProcessorPil(size=SIZE)
    qformer = TOWER | SPREAD | {"num_hidden_layers": 2, "encoder_hidden_size": 16}
    qformer |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    if instruct:
        processor = hf.InstructBlipProcessor(images, tokenizer, bert_tokenizer(), num_query_tokens=3)
        qformer["vocab_size"] = len(processor.qformer_tokenizer)
    else:
        processor = hf.Blip2Processor(images, tokenizer, num_query_tokens=3)
    opt = {"ffn_dim": 32, "word_embed_proj_dim": 24, "dropout": 0.0, "init_std": 0.2}
    text = {
        "t5": lambda: t5_config(tokenizer),
        "opt": lambda: hf.OPTConfig(**decoder(tokenizer, **opt)),
        "llama": lambda: hf.LlamaConfig(**decoder(tokenizer)),
    }[language]()
    family = "InstructBlip" if instruct else "Blip2"
    config = getattr(hf, f"{family}Config")(
        vision_config=TOWER | SQUARE | SPREAD,
        qformer_config=qformer,
        text_config=text,
        num_query_tokens=3,
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    model = getattr(hf, f"{family}ForConditionalGeneration")(config)
    torch.nn.init.normal_(model.query_tokens)
    torch.nn.init.normal_(model.language_projection.weight, std=0.3)
    if language == "t5":
        give_own_head(model.language_model)
        model.all_tied_weights_keys.pop("language_model.lm_head.weight", None)
    return model, processor


def blip_vqa():
    tokenizer = bert_tokenizer()
    text = TOWER | SPREAD | {"num_hidden_layers": 2, "vocab_size": len(tokenizer), "encoder_hidden_size": 16}
    text |= {"bos_token_id": 5, "sep_token_id": 3, "pad_token_id": 0}
    config = hf.BlipConfig(text_config=text, vision_config=TOWER | SQUARE | SPREAD, **SPREAD)
    return hf.BlipForQuestionAnswering(config), hf.BlipProcessor(hf.BlipImageProcessorPil(size=SIZE), tokenizer)


def qwen():
    marks = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    tokenizer = byte_tokenizer(marks)
    start, end, image, video = tokenizer.convert_tokens_to_ids(marks)
    images = hf.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1600})
    template = CHAT.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>").replace("END", "</s>")
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 2, 2]}
    tower = {"depth": 4, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 24}
    config = hf.Qwen2_5_VLConfig(
        vision_config=tower | SPREAD | {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1, 3]},
        text_config=decoder(tokenizer, rope_parameters=rope),
        image_token_id=image,
        video_token_id=video,
        vision_start_token_id=start,
        vision_end_token_id=end,
    )
    return hf.Qwen2_5_VLForConditionalGeneration(config), QwenImageProcessing(images, tokenizer, chat_template=template)


def vit_t5(tower="Siglip"):
    configs = {
        "Siglip": hf.SiglipVisionConfig,
        "CLIP": hf.CLIPVisionConfig,
        "ViT": functools.partial(hf.ViTConfig, **SPREAD),
        "Dinov2": functools.partial(hf.Dinov2Config, layerscale_value=0.7, **SPREAD),
    }
    tokenizer = t5_tokenizer()
    language = hf.T5ForConditionalGeneration(t5_config(tokenizer))
    give_own_head(language)
    model = ViTT5(ViTT5Config(configs[tower](**TOWER, **SQUARE), language.config), language_model=language)
    return model, ViTT5Processor(hf.ViTImageProcessorPil(size=SIZE), tokenizer)


BUILDERS = {
    "idefics3": idefics3,
    "smolvlm": lambda: idefics3("SmolVLM"),
    "llava": llava,
    "blip2_t5": lambda: blip2("t5"),
    "blip2_opt": lambda: blip2("opt"),
    "instructblip_t5": lambda: blip2("t5", instruct=True),
    "instructblip_vicuna": lambda: blip2("llama", instruct=True),
    "blip_vqa": blip_vqa,
    "qwen2_5_vl": qwen,
    "vit_t5": vit_t5,
    "clip_t5": lambda: vit_t5("CLIP"),
    "plain_vit_t5": lambda: vit_t5("ViT"),
    "dinov2_t5": lambda: vit_t5("Dinov2"),
}


# One host of each architecture: tiles, a Q-Former with T5, a packed sequence, and an assembled model.
CORE_HOSTS = ("idefics3", "instructblip_t5", "qwen2_5_vl", "clip_t5")
SAMPLED_HOSTS = [name if name in CORE_HOSTS else pytest.param(name, marks=pytest.mark.slow) for name in BUILDERS]
"""Every host, for a costly test that `make test` runs on `CORE_HOSTS`, and `make test-slow` on the others."""


@functools.cache
def _built(name):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model, processor = BUILDERS[name]()
    return model.eval(), processor


def tiny_host(name):
    """A stock model and its processor. Every call gives a new copy of the same weights."""
    return copy.deepcopy(_built(name))


def open_gates(model):
    """Move every fusion weight off its start, since zeros hide faults."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for weight in model.fusion.parameters():
            weight += (torch.randn(weight.shape, generator=generator) * 0.3 + 0.5 * (weight.numel() == 1)).to(weight)
    return model


def tiny_model(name="idefics3", opened=True, **options):
    """A question-aware model and its processor, with open gates unless told otherwise."""
    model, processor = qavit_hf.retrofit(*tiny_host(name), **options)
    return open_gates(model) if opened else model, processor


QUESTIONS = ["what colour?", "how many of the blue sign is red?", "is the sign red?"]
ANSWERS = ["red", "blue sign", "is 3"]
PICTURES = [picture(0), picture(1, (24, 50)), picture(0)]


def tiny_batch(processor, answers=ANSWERS):
    """Questions of three lengths, about pictures of two shapes. The first picture comes twice."""
    return processor(images=PICTURES, text=QUESTIONS, answers=answers)


def compute_losses(model, inputs):
    """Each answer's weighted loss."""
    return model.compute_answer_losses(model(**inputs), inputs["labels"], inputs.get("answer_weights"))


def without_question(inputs):
    return {name: tensor for name, tensor in inputs.items() if not name.startswith("question_")}


def train_steps(model, inputs, steps=2):
    """Take plain optimiser steps, and return the names of the weights that moved."""
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=0.01)
    model.train()
    for _ in range(steps):
        model(**inputs).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval()
    return {name for name, weight in model.named_parameters() if not torch.equal(weight, before[name])}


def save_host(name, folder, dtype=torch.float32):
    """Save a stock model and its processor, as on the Hub. A ViT+T5 is saved as `vision` and `language`."""
    host, processor = tiny_host(name)
    host.to(dtype)
    parts = {folder: (host, processor)}
    if isinstance(host, ViTT5):
        parts = {
            folder / "vision": (host.tower, processor.image_processor),
            folder / "language": (host.language_model, processor.tokenizer),
        }
    for path, pair in parts.items():
        for part in pair:
            part.save_pretrained(path)
    return folder


def from_saved_host(folder, **options):
    """`retrofit` or `assemble` what `save_host` saved, in float32 unless told otherwise."""
    options = {"dtype": torch.float32} | options
    if (folder / "vision").is_dir():
        return qavit_hf.assemble(folder / "vision", folder / "language", **options)
    return qavit_hf.retrofit(folder, **options)


def assert_same(first, second):
    """Equal to the last bit, dtypes included."""
    torch.testing.assert_close(first, second, rtol=0, atol=0)
