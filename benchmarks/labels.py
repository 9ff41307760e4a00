"""A synthetic task, and a small BLIP-2 that has learnt it without seeing the question.

A picture holds small labels, each a letter above a number, and a question asks for the number under one letter. The
host's Q-Former hands the language model only a few tokens, so it can pass on one label, but not a dozen.
"""

import functools
import json
import string
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from PIL import Image, ImageDraw, ImageFont
from tqdm.auto import trange

CELL, GRID, LABELS = 16, 5, 12
SIDE = CELL * GRID
LETTERS = "ABCDEFGHJKLMNPRS"
CHARACTERS = LETTERS + string.digits
QUESTION = "Which number is under {}?"
PROMPT = "Question: {} Short answer:"
VISUAL_TOKENS, WIDTH = 2, 64
_MEAN, _DEVIATION = 0.92, 0.25


@functools.cache
def _ink(text: str) -> np.ndarray:
    picture = Image.new("L", (CELL - 2, 7))
    ImageDraw.Draw(picture).text((CELL // 2 - 1, 7), text, 255, ImageFont.load_default(9), anchor="ms")
    return np.asarray(picture)


def draw(generator: np.random.Generator, count: int = LABELS) -> tuple[np.ndarray, list[dict]]:
    """A grey picture, and each label's question, answer, letter and cell, as (row, column)."""
    ink, rows = np.zeros((SIDE, SIDE)), []
    cells, letters = generator.permutation(GRID**2)[:count], generator.permutation(len(LETTERS))[:count]
    draws = generator.integers((10, 0, 0), (100, 2, 3), (count, 3)).tolist()
    for cell, letter, (number, down, right) in zip(cells.tolist(), letters, draws, strict=True):
        row, column = divmod(cell, GRID)
        top, left = row * CELL + down, column * CELL + right
        ink[top : top + 7, left : left + CELL - 2] = _ink(LETTERS[letter])
        ink[top + 8 : top + 15, left : left + CELL - 2] = _ink(str(number))
        label = {"letter": LETTERS[letter], "cell": (row, column)}
        rows.append({"question": QUESTION.format(LETTERS[letter]), "answer": str(number)} | label)
    paper = generator.integers(215, 256, ink.shape)
    return (paper * (1 - ink / 255)).astype(np.uint8), rows


def write_split(folder: Path, name: str, pictures: int, questions: int = 4) -> Path:
    file = folder / f"{name}.jsonl"
    if not file.exists():
        (folder / name).mkdir(parents=True, exist_ok=True)
        generator, lines = np.random.default_rng(list(name.encode())), []
        for index in range(pictures):
            picture, rows = draw(generator)
            Image.fromarray(picture).save(folder / name / f"{index}.png")
            lines += [json.dumps({"image": f"{name}/{index}.png"} | row) + "\n" for row in rows[:questions]]
        file.write_text("".join(lines))
    return file


def new_host() -> tuple:
    words = {f"▁{word}" for word in PROMPT.format(QUESTION.format("")).replace("?", "").split() + list(LETTERS)}
    pieces = ["▁", "?", *string.digits, *sorted(words)]
    vocabulary = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *((piece, -1.0) for piece in pieces)]
    images = hf.BlipImageProcessorPil(size={"height": SIDE, "width": SIDE}, image_mean=_MEAN, image_std=_DEVIATION)
    processor = hf.Blip2Processor(images, hf.T5Tokenizer(vocab=vocabulary, extra_ids=0), num_query_tokens=VISUAL_TOKENS)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_attention_heads": 4, "initializer_range": 0.05}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    language = {"d_model": WIDTH, "d_kv": WIDTH // 4, "d_ff": 2 * WIDTH, "num_layers": 1, "num_heads": 4}
    config = hf.Blip2Config(
        vision_config=sizes | {"num_hidden_layers": 4, "image_size": SIDE, "patch_size": CELL},
        qformer_config=sizes | no_dropout | {"num_hidden_layers": 1, "encoder_hidden_size": WIDTH},
        text_config=hf.T5Config(
            vocab_size=len(processor.tokenizer), decoder_start_token_id=0, dropout_rate=0.0, **language
        ),
        num_query_tokens=VISUAL_TOKENS,
        image_token_index=processor.tokenizer.convert_tokens_to_ids("<image>"),
        initializer_range=0.1,
    )
    host = hf.Blip2ForConditionalGeneration(config)
    torch.nn.init.normal_(host.query_tokens)
    return host, processor


def pretrain(folder: Path, steps: int = 2000, batch: int = 64) -> Path:
    """Train every weight of a new host, on fresh pictures with from one label to all. Returns its folder.

    Besides answering, the tower learns to name each patch's characters, so that it holds all the text, as a large
    pretrained tower would.
    """
    if (folder / "model.safetensors").exists():
        return folder
    torch.manual_seed(0)
    (host, processor), generator = new_host(), np.random.default_rng(0)
    reader = torch.nn.Linear(WIDTH, 3 * len(CHARACTERS))
    weights = [*host.parameters(), *reader.parameters()]
    optimizer = torch.optim.AdamW(weights, 2e-3, betas=(0.9, 0.98), fused=True)
    schedule = hf.get_cosine_schedule_with_warmup(optimizer, 100, steps)
    for _ in (bar := trange(steps, desc="Pretraining", mininterval=10)):
        drawn = [draw(generator, min(count, LABELS)) for count in generator.geometric(0.3, batch)]
        prompts = ["<image>" * VISUAL_TOKENS + PROMPT.format(rows[0]["question"]) for _, rows in drawn]
        pixels = torch.from_numpy(np.stack([picture for picture, _ in drawn]))[:, None].expand(-1, 3, -1, -1)
        output = host(
            pixel_values=(pixels / 255 - _MEAN) / _DEVIATION,
            labels=processor.tokenizer([rows[0]["answer"] for _, rows in drawn], return_tensors="pt").input_ids,
            **processor.tokenizer(prompts, return_tensors="pt"),
        )
        labels = [(index, row) for index, (_, rows) in enumerate(drawn) for row in rows]
        patches = output.vision_outputs.last_hidden_state[:, 1:].unflatten(1, (GRID, GRID))
        named = reader(patches[torch.tensor([(index, *row["cell"]) for index, row in labels]).unbind(1)])
        characters = [CHARACTERS.index(one) for _, row in labels for one in row["letter"] + row["answer"]]
        reading = torch.nn.functional.cross_entropy(named.view(len(characters), -1), torch.tensor(characters))
        (output.loss + reading).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step(), optimizer.zero_grad(), schedule.step()
        bar.set_postfix(answering=output.loss.item(), reading=reading.item(), refresh=False)
    processor.save_pretrained(folder)
    host.save_pretrained(folder)
    return folder
