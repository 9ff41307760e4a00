import json
import os
import subprocess
import sys

import transformers as hf

from qavit_hf import QAViTForConditionalGeneration
from tests.tiny import picture, tiny_model

SCRIPT = """
import json, sys
from transformers import AutoModel, AutoProcessor, pipeline
import qavit_hf

folder, image = sys.argv[1:]
live = {"model": AutoModel.from_pretrained(folder), "processor": AutoProcessor.from_pretrained(folder)}
keys = {"visual-question-answering": "answer", "vqa": "answer", "image-text-to-text": "generated_text"}
answers = []
for source in ({"model": folder}, live):
    for task, key in keys.items():
        answers.append(pipeline(task, **source)(image, "what is red?", max_new_tokens=4, brief=True)[0][key])
print(json.dumps(answers))
"""


def test_importing_the_package_is_enough_in_a_fresh_process(tmp_path):
    model, processor = tiny_model()
    vqa = hf.pipeline("vqa", model=model, processor=processor)
    vqa.save_pretrained(tmp_path)
    picture().save(image := tmp_path / "a.png")
    command = [sys.executable, "-c", SCRIPT, tmp_path, image]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [vqa(image, "what is red?", max_new_tokens=4)[0]["answer"]] * 6


def test_the_auto_classes_load_the_model(tmp_path):
    tiny_model("vit_t5")[0].save_pretrained(tmp_path)
    for auto in (hf.AutoModel, hf.AutoModelForVisualQuestionAnswering, hf.AutoModelForImageTextToText):
        assert type(auto.from_pretrained(tmp_path)) is QAViTForConditionalGeneration
