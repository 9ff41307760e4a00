"""Make SmolVLM question-aware, fine-tune it on drawn signs and labels, and answer through `pipeline`."""

import argparse
import json
import random
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageFont
from transformers import pipeline

import qavit_hf
from qavit_hf import QAViTTrainer, QAViTTrainingArguments
from qavit_hf.hardware import default_dtype

COLOURS = {"red": "#c62828", "green": "#2e7d32", "blue": "#1552b8", "purple": "#7b1fa2", "black": "#151515"}
WORDS = "BAKERY BANK BRIDGE CAFE CINEMA EXIT FERRY GARDEN HOTEL MARKET MUSEUM PARK SCHOOL TAXI TOWER ZOO".split()  # noqa: SIM905
PLACES = ("top", "middle", "bottom")


def draw_picture(rng: random.Random) -> tuple[Image.Image, list[tuple[str, str]]]:
    """Three signs on a post, each with a numbered label, and four questions about them."""
    picture = Image.new("RGB", (384, 384), tuple(rng.randint(205, 240) for _ in range(3)))
    pen = ImageDraw.Draw(picture)
    pen.rectangle((140, 20, 154, 384), fill="#8a8a8a")
    signs = list(zip(rng.sample(sorted(COLOURS), 3), rng.sample(WORDS, 3), rng.sample(range(11, 99), 3), strict=True))
    for row, (colour, word, number) in enumerate(signs):
        x, y = rng.randint(15, 55), 30 + 118 * row + rng.randint(-10, 10)
        pen.rounded_rectangle((x, y, x + 220, y + 80), 10, fill=COLOURS[colour])
        pen.text((x + 110, y + 40), word, "white", ImageFont.load_default(40), anchor="mm")
        pen.rectangle((x + 228, y + 14, x + 308, y + 66), fill="white", outline="black", width=2)
        pen.text((x + 268, y + 40), str(number), "black", ImageFont.load_default(36), anchor="mm")
    a, b, c, d = (rng.randrange(3) for _ in range(4))
    return picture, [
        (f"What does the {signs[a][0]} sign say?", signs[a][1]),
        (f"What colour is the {signs[b][1]} sign?", signs[b][0]),
        (f"Which number is on the label beside the {signs[c][0]} sign?", str(signs[c][2])),
        (f"Where on the post is the {signs[d][1]} sign?", PLACES[d]),
    ]


def write_questions(folder: Path, split: str, pictures: int) -> Path:
    """Draw pictures, and write their questions as JSON Lines: the form that your own data can take."""
    rng, rows = random.Random(split), []
    (folder / split).mkdir(parents=True, exist_ok=True)
    for number in range(pictures):
        picture, questions = draw_picture(rng)
        picture.save(folder / split / f"{number}.png")
        rows += [{"image": f"{split}/{number}.png", "question": asked, "answer": answer} for asked, answer in questions]
    file = folder / f"{split}.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--out", type=Path, default=Path("out/demo"), help="an earlier demo there is replaced")
    # Without native bfloat16, a step takes more than twice as long.
    parser.add_argument("--steps", type=int, default=60 if default_dtype() == torch.bfloat16 else 24)
    parser.add_argument("--test-pictures", type=int, default=16)
    args = parser.parse_args()

    print("1/5 Drawing signs and labels", flush=True)
    train = write_questions(args.out / "data", "train", args.steps)
    test = write_questions(args.out / "data", "test", args.test_pictures)

    print(f"2/5 Retrofitting {args.host}, and scoring it on held-out pictures", flush=True)
    model, processor = qavit_hf.retrofit(args.host)
    settings = QAViTTrainingArguments(
        str(args.out / "model"), max_steps=args.steps, per_device_train_batch_size=4, overwrite_output_dir=True
    )
    trainer = QAViTTrainer(model=model, args=settings, train_dataset=train, processing_class=processor)
    before = trainer.predict(test)
    print(f"Held-out accuracy before: {before.score:.1%}")

    print("3/5 Fine-tuning", flush=True)
    trainer.train()

    print("4/5 Scoring again", flush=True)
    after = trainer.predict(test)

    print(f"5/5 Loading {settings.output_dir} in a pipeline", flush=True)
    vqa = pipeline("visual-question-answering", model=settings.output_dir)
    examples = qavit_hf.load_examples(test)[:4]
    print(examples[0].image)
    for example, (best,) in zip(examples, vqa(examples[0].image, [row.question for row in examples]), strict=True):
        print(f"  {example.question}  {best['answer']} (score {best['score']:.2f}; expected {example.answers[0]})")
    questions = len(after.predictions)
    print(f"Held-out accuracy on {questions} questions: {before.score:.1%} before, {after.score:.1%} after")


if __name__ == "__main__":
    main()
