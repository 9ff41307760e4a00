"""Support one more family from outside the package: ViP-LLaVA, which reads several layers of a CLIP tower.

    python examples/add_a_host.py llava-hf/vip-llava-7b-hf photo.jpg "What is in the red circle?"

Import this module before loading a checkpoint of the family, too.
"""

import argparse

from transformers import pipeline

import qavit_hf


class VipLlavaHost(qavit_hf.Host):
    # The default paths fit this family, and its config names the tower layers that it reads.
    model_class = "VipLlavaForConditionalGeneration"


qavit_hf.register_host("vipllava", VipLlavaHost())


def main(arguments=None):
    parser = argparse.ArgumentParser(description="Ask a question-aware ViP-LLaVA about an image.")
    for name in ("host", "image", "question"):
        parser.add_argument(name)
    args = parser.parse_args(arguments)
    model, processor = qavit_hf.retrofit(args.host)
    vqa = pipeline("visual-question-answering", model=model, processor=processor)
    print(vqa(args.image, args.question))


if __name__ == "__main__":
    main()
