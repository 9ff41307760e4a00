"""A tiny random BERT, and cue models on it."""

from pathlib import Path

import torch
import transformers as hf

import qavit_hf
from tests import tiny
from tests.tiny_cues import tiny_settings

POOL = [("red",), ("blue", "Blue", "red"), ("3",), ("the sign",)]


def save_bert(folder, positions=64):
    """A BERT as it is published: with its pretraining head and its tokenizer."""
    folder = Path(folder, f"tiny-bert-{positions}")
    if not folder.is_dir():
        tokenizer = tiny.bert_tokenizer()
        shape = tiny.TOWER | tiny.SPREAD | {"num_hidden_layers": 2, "max_position_embeddings": positions}
        with torch.random.fork_rng():
            torch.manual_seed(0)
            hf.BertForMaskedLM(hf.BertConfig(vocab_size=len(tokenizer), **shape)).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return folder


def examples(count=8):
    """Two questions about each picture. They bring their OCR tokens, so that no test waits for OCR."""
    pictures = [tiny.picture(n) for n in range(count // 2)]
    return [
        qavit_hf.Example(n, pictures[n // 2], f"what is {'the ' * (n % 3)}{n}?", POOL[n % 4], cues={"ocr": ("a",) * n})
        for n in range(count)
    ]


def tiny_cue_model(folder, cues=(), **options):
    """A cue model and its processor, with `examples()` in its pool and its reference index."""
    options = {"bert": save_bert(folder), "cue_settings": tiny_settings(folder)} | options
    model, processor = qavit_hf.build_cue_model(examples(), cues, **options)
    if "reference" in cues:
        processor.cue_extractor.build_index(examples())
    return model, processor
