"""The TRL example, from a CSV to the pipelines."""

import runpy
from pathlib import Path

import transformers as hf

from tests import tiny


def test_the_example_trains_a_model_that_answers_with_its_training_prompt(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.save_host("llava", tmp_path / "host")
    tiny.picture().save("0.png")
    Path("train.csv").write_text("image,question,answer\n0.png,what?,red\n0.png,how many?,3\n")
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples/finetune_trl.py"))["main"]
    main(["train.csv", "--host", "host", "--out", "out", "--max-steps", "2"])

    vqa, chat = (hf.pipeline(task, model="out") for task in ("vqa", "image-text-to-text"))
    assert all(weight.any() for weight in vqa.model.fusion.parameters() if weight.ndim == 2)
    content = [{"type": "image", "image": "0.png"}, {"type": "text", "text": "what?"}]
    messages = [{"role": "user", "content": content}]
    expected = vqa.processor.apply_chat_template(messages, tokenize=True)
    tiny.assert_same(dict(vqa.processor("0.png", "what?")), dict(expected))
    reply = chat(text=messages, max_new_tokens=3, return_full_text=False)[0]["generated_text"]
    assert reply.strip() == vqa("0.png", "what?", max_new_tokens=3)[0]["answer"]
