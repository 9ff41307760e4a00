import re

from transformers import AutoModel, AutoProcessor

from tests import tiny

SHARED_FILES = {
    *(".gitattributes", "README.md", "chat_template.jinja", "config.json", "generation_config.json"),
    *("modeling_qavit.py", "processor_config.json", "tokenizer.json", "tokenizer_config.json"),
}
FULL_FILES, SMALL_FILES = SHARED_FILES | {"model.safetensors"}, SHARED_FILES | {"trained.safetensors"}


def assert_loads_as(name, model, processor, **options):
    loaded, its_processor = AutoModel.from_pretrained(name, **options), AutoProcessor.from_pretrained(name, **options)
    tiny.assert_same(loaded(**tiny.tiny_batch(its_processor)).logits, model(**tiny.tiny_batch(processor)).logits)
    return loaded


def assert_never_held(repo, *secrets):
    for files in repo.commits.values():
        for name, content in files.items():
            assert not [secret for secret in secrets if str(secret).encode() in content], name


def run_snippet(card, folder, monkeypatch):
    """Run a card's Python as a reader would, in a folder with the picture that it names."""
    (snippet,) = re.findall(r"```python\n(.*?)```", card, re.DOTALL)
    tiny.picture().save(folder / "photo.jpg")
    monkeypatch.chdir(folder)
    exec(snippet, {})
