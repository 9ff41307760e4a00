"""Fine-tune with TRL's `SFTTrainer`, on a CSV or any other data that `load_examples` reads.

pip install trl
python examples/finetune_trl.py train.csv --out out
"""

import argparse

import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

import qavit_hf
from qavit_hf.images import load_image


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Fine-tune the fusion and the projector with TRL.")
    parser.add_argument("train")
    parser.add_argument("--host", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--out", required=True)
    parser.add_argument("--max-steps", type=int, default=-1, help="default: three epochs")
    args = parser.parse_args(arguments)

    rows = [
        {
            "image": load_image(example.image),
            "prompt": [{"role": "user", "content": example.question}],
            "completion": [{"role": "assistant", "content": example.answers[0]}],
        }
        for example in qavit_hf.load_examples(args.train)
    ]
    # TRL adds no short-answer instruction. With this `prompt`, the `vqa` pipeline and `qavit eval` add none either.
    model, processor = qavit_hf.retrofit(args.host, prompt="{question}")
    model.prepare_for_training()  # in bfloat16, the projector would round most of its updates away
    config = SFTConfig(
        args.out, max_steps=args.max_steps, learning_rate=1e-4, use_cpu=not torch.accelerator.is_available()
    )
    trainer = SFTTrainer(model, args=config, train_dataset=Dataset.from_list(rows), processing_class=processor)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
