"""The page of `qavit demo`, as a Hugging Face Space. The variable QAVIT_MODEL names a question-aware model."""

import os

from transformers import AutoModel, AutoProcessor

from qavit_hf.hardware import default_device
from qavit_hf.page import build_page, serve

name = os.environ.get("QAVIT_MODEL")
if not name:
    raise SystemExit("Set the variable QAVIT_MODEL to the Hub id or the folder of a question-aware model.")
demo = build_page(AutoModel.from_pretrained(name).to(default_device()), AutoProcessor.from_pretrained(name))

if __name__ == "__main__":
    # A Space's proxy reaches the page from outside its container.
    print(serve(demo, host="0.0.0.0" if os.environ.get("SPACE_ID") else "127.0.0.1"), flush=True)
    demo.block_thread()
