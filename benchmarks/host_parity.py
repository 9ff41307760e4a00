"""How many of the stock host's answers an untrained `residual` retrofit gives, with the same prompt and one tile.

python benchmarks/host_parity.py QUESTIONS.jsonl --dtype float32
"""

import argparse
import itertools

from tqdm.auto import tqdm
from transformers import AutoModelForImageTextToText, AutoProcessor, pipeline

import qavit_hf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--host", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--every", type=int, default=1, help="take only every so many of the questions")
    args = parser.parse_args()

    model, processor = qavit_hf.retrofit(args.host, dtype=args.dtype, max_tiles=1)
    ours = pipeline("visual-question-answering", model=model, processor=processor, max_new_tokens=16)
    host = AutoModelForImageTextToText.from_pretrained(args.host, dtype=args.dtype).to(model.device)
    stock = AutoProcessor.from_pretrained(args.host, do_image_splitting=False)

    same = asked = 0
    examples = qavit_hf.load_examples(args.data)[:: args.every]
    for _, group in itertools.groupby(tqdm(examples), key=lambda example: example.image):
        rows = list(group)
        for row, (best,) in zip(rows, ours(rows), strict=True):
            text = {"type": "text", "text": processor.prompt.replace("{question}", row.question)}
            chat = [{"role": "user", "content": [{"type": "image", "path": row.image}, text]}]
            inputs = stock.apply_chat_template(
                chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
            ).to(host.device)
            tokens = host.generate(**inputs, max_new_tokens=16)[0, inputs["input_ids"].shape[1] :]
            expected = stock.decode(tokens, skip_special_tokens=True).strip()
            asked, same = asked + 1, same + (best["answer"] == expected)
            if best["answer"] != expected:
                print(f"{row.id}: {best['answer']!r}, but the host says {expected!r}", flush=True)
    print(f"{same} of {asked} answers are the host's, in {args.dtype}.")


if __name__ == "__main__":
    main()
