"""Which of a folder's files make up a model. Nothing else is ever uploaded."""

import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qavit_hf.hub.shim import auto_map, is_ours
from qavit_hf.locking import LOCK_FILE, OWNER_FILE

CONFIG = "config.json"
PROCESSOR_CONFIG = "processor_config.json"
TRAINED_WEIGHTS_NAME = "trained.safetensors"
CUE_CONFIG, REFERENCE_INDEX = "cues.json", "reference_index.safetensors"
README = "README.md"

# huggingface_hub omits `.cache/huggingface`, at any depth, from every directory upload.
PRIVATE_DIRECTORY = ".cache/huggingface/qavit"
PRIVATE_INDEX = f"{PRIVATE_DIRECTORY}/{REFERENCE_INDEX}"
CUE_MODEL_PATHS = f"{PRIVATE_DIRECTORY}/cue_model_paths.json"
BASE_PATHS = f"{PRIVATE_DIRECTORY}/base_paths.json"
# The key that marks a `config.json` as an adapter's record of its base.
ADAPTER_BASE = "adapter_base"

_FULL, _INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, _ADAPTER = "adapter_config.json", "adapter_model.safetensors"
_GENERATION = "generation_config.json"

_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
# Wider than what is uploaded: left beside a new model, any of these could be loaded in its place.
MODEL_FILE = re.compile(
    r"(adapter_|generation_)?config\.json|trained\.safetensors"
    r"|(pytorch_|adapter_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)
PROCESSOR_FILE = re.compile(
    rf"{re.escape(CUE_CONFIG)}|{re.escape(REFERENCE_INDEX)}|"
    r"((video_)?pre)?processor_config\.json|(\w+_tokenizer/)?("
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|chat_template)\.json|(vocab|merges)\.txt"
    r"|(tokenizer|spiece|sentencepiece\.bpe)\.model|chat_template\.jinja|additional_chat_templates/[\w.-]+\.jinja)"
)

# Loading options and origins, which transformers may carry from `from_pretrained` into a saved config.
_PRIVATE_KEY = re.compile(r"_?name_or_path|cache_dir|offload_folder|proxies|token|use_auth_token")
_PATH_KEY = re.compile(r".*_(file|path|dir|folder)")


def read_json(file: Path) -> dict[str, Any]:
    """The object in `file`, which is empty if there is no such file."""
    if not file.is_file():
        return {}
    try:
        content = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise ValueError(f"{file} does not hold a JSON object.")
    return content


def write_json(file: Path, content: dict[str, Any]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def form_of(folder: Path) -> str:
    """`"full"`, `"small"`, or `"adapter"` for one of peft's. Raises for a folder that holds none of these."""
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder.")
    if config := read_json(folder / CONFIG):
        if not is_ours(config.get("model_type")):
            raise ValueError(f"{folder} holds a {config.get('model_type')!r} model, which is not question-aware.")
        return "adapter" if ADAPTER_BASE in config else "small" if config.get("trained_only") else "full"
    if (folder / ADAPTER_CONFIG).is_file():
        return "adapter"
    hint = " Name one of its checkpoints." if any(folder.glob(f"checkpoint-*/{CONFIG}")) else ""
    raise FileNotFoundError(f"{folder} holds no model: it has no {CONFIG}.{hint}")


def is_empty_directory(path: Path) -> bool:
    """Return whether `path` is absent, or a directory that holds nothing but a lock."""
    return not path.exists() or (path.is_dir() and all(file.name in (LOCK_FILE, OWNER_FILE) for file in path.iterdir()))


def holds_model(folder: Path) -> bool:
    return (folder / CONFIG).is_file() or (folder / ADAPTER_CONFIG).is_file()


def read_adapter_base_name(directory: Path) -> str | None:
    return read_json(directory / ADAPTER_CONFIG).get("base_model_name_or_path")


def check_sources(base_models: dict[str, dict[str, Any]]) -> None:
    """Refuse a small checkpoint whose frozen weights nobody else could get."""
    for source in base_models.values():
        if not source.get("revision"):
            raise ValueError(
                f"This small checkpoint takes its frozen weights from the local folder {source['name']}, so nobody "
                "else could load it. Publish the full model, or train on a host that is named by its Hub id."
            )


def check_cue_models(settings: dict[str, dict[str, Any]]) -> None:
    """Refuse cues whose models nobody else could get. `settings` are those of a `CueExtractor`."""
    for name, of_cue in settings.items():
        if "model" in of_cue and not is_hub_id(of_cue["model"]):
            raise ValueError(
                f"The {name} cue takes its model from a local directory, so nobody else could load it. Publish that "
                "model, and name it by its Hub id in `cue_settings`."
            )


def is_hub_id(name: str) -> bool:
    return not Path(name).exists() and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) is not None


def has_public_base(directory: Path) -> bool:
    """Return whether the adapter in `directory` takes all its base's weights from there or from the Hub."""
    config = read_json(directory / CONFIG)
    if not config:
        return is_hub_id(read_adapter_base_name(directory) or "")
    sources = config["base_models"].values() if config.get("trained_only") else [config[ADAPTER_BASE]]
    return all(source and source["revision"] for source in sources)


def model_files(folder: Path) -> dict[str, Path]:
    """The config and weights, by their names in a repository. Raises unless they are complete."""
    form = form_of(folder)
    if form == "adapter":
        config = read_json(folder / CONFIG)
        names = [ADAPTER_CONFIG, _ADAPTER, *([CONFIG] if config else [])]
        names += [TRAINED_WEIGHTS_NAME] if config.get("trained_only") else []
    elif form == "small":
        check_sources(read_json(folder / CONFIG)["base_models"])
        names = [CONFIG, TRAINED_WEIGHTS_NAME]
    elif (folder / _INDEX).is_file() and not (folder / _FULL).is_file():
        shards = sorted(set(read_json(folder / _INDEX).get("weight_map", {}).values()))
        if not shards or not all(map(_SHARD.fullmatch, shards)):
            raise ValueError(f"{folder / _INDEX} does not list a model's shards.")
        names = [CONFIG, _INDEX, *shards]
    else:
        names = [CONFIG, _FULL]
    for name in names:
        if not (folder / name).is_file():
            raise FileNotFoundError(f"The model in {folder} is incomplete: it has no {name}.")
        if name.endswith(".safetensors"):
            _check_whole(folder / name)
    return {name: folder / name for name in names}


def _check_whole(file: Path) -> None:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(file, "numpy"):
            pass
    except SafetensorError as error:
        raise ValueError(f"{file} is damaged or cut short: {error}.") from None


def generation_files(folder: Path) -> dict[str, Path]:
    return {_GENERATION: folder / _GENERATION} if (folder / _GENERATION).is_file() else {}


def processor_settings(folder: Path) -> dict[str, Any]:
    """Those of the project's processor in `folder`; empty if it has none."""
    return read_json(folder / PROCESSOR_CONFIG).get("qavit", {})


def processor_files(folder: Path) -> dict[str, Path]:
    if not processor_settings(folder):
        raise FileNotFoundError(f"{folder} holds no processor. Save it there with `processor.save_pretrained`.")
    index_path = find_reference_index(folder)
    return _list_processor_files(folder) | ({REFERENCE_INDEX: index_path} if index_path else {})


def _list_processor_files(directory: Path) -> dict[str, Path]:
    patterns = ("*", "*_tokenizer/**/*", "additional_chat_templates/*")
    paths = {path.relative_to(directory).as_posix(): path for pattern in patterns for path in directory.glob(pattern)}
    return {name: path for name, path in paths.items() if PROCESSOR_FILE.fullmatch(name) and path.is_file()}


def find_reference_index(directory: Path) -> Path | None:
    """Return the index file in `directory`: a saved processor's, or a standalone or published one."""
    return next(filter(Path.is_file, (directory / PRIVATE_INDEX, directory / REFERENCE_INDEX)), None)


def compute_processor_digest(directory: Path) -> str:
    """Identify the processor in `directory`, ignoring a tokenizer's runtime state. It is empty if there is none."""
    if not processor_settings(directory):
        return ""
    content: dict[str, Any] = {CUE_MODEL_PATHS: read_json(directory / CUE_MODEL_PATHS)}
    for name, file in processor_files(directory).items():
        if file.name == "tokenizer.json":
            content[name] = [value for key, value in read_json(file).items() if key in ("added_tokens", "model")]
        elif file.suffix != ".json":
            with file.open("rb") as stream:
                content[name] = hashlib.file_digest(stream, "sha256").hexdigest()
        elif file.name != "tokenizer_config.json":
            content[name] = remove_private_keys(read_json(file))
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def check_form_replaceable(directory: Path, staging_directory: Path) -> None:
    """Raise if a trained-only checkpoint would replace a full one."""
    weight_files = sorted(directory.glob("model*.safetensors"))
    if form_of(staging_directory) == "small" and weight_files:
        raise FileExistsError(f"{weight_files[0]} belongs to a full checkpoint. Save the small one elsewhere.")


def list_superseded_files(directory: Path, new_names: Sequence[str]) -> list[str]:
    """Name the files in `directory` that would be loaded together with the newly saved `new_names`, or instead."""
    names = []
    model_names = [path.name for path in directory.iterdir() if MODEL_FILE.fullmatch(path.name)]
    if ADAPTER_CONFIG in new_names:
        # Without a config of its own, the adapter is being saved beside its base.
        names += [name for name in model_names if name.startswith("adapter_") or CONFIG in new_names]
    elif {_FULL, _INDEX, TRAINED_WEIGHTS_NAME}.intersection(new_names):
        # Beside a full checkpoint's weights, a training run needs the trained ones to resume.
        is_full = not {_FULL, _INDEX}.isdisjoint(model_names)
        names += [name for name in model_names if name != TRAINED_WEIGHTS_NAME or not is_full]
    if CONFIG in new_names:
        names.append(BASE_PATHS)
    if PROCESSOR_CONFIG in new_names and (holds_model(directory) or (directory / PROCESSOR_CONFIG).is_file()):
        names += [*_list_processor_files(directory), PRIVATE_INDEX, CUE_MODEL_PATHS]
    if {REFERENCE_INDEX, PRIVATE_INDEX}.intersection(new_names):
        names += [REFERENCE_INDEX, PRIVATE_INDEX]
    return names


def public_config(file: Path) -> str:
    """A `*config.json` as it is published: with no trace of this machine, and pointing at the shim."""
    config = remove_private_keys(read_json(file))
    if file.name in (CONFIG, PROCESSOR_CONFIG):
        config["auto_map"] = auto_map(config.get("model_type"), config.get("processor_class", "QAViTProcessor"))
    return json.dumps(config, indent=2, ensure_ascii=False) + "\n"


def remove_private_keys(value: Any) -> Any:
    """Return a JSON value without the paths and loading options in it."""
    if not isinstance(value, dict):
        return value
    return {
        key: remove_private_keys(item)
        for key, item in value.items()
        if not _PRIVATE_KEY.fullmatch(key)
        # An adapter's base has been checked to be a Hub id.
        and not (isinstance(item, str) and _PATH_KEY.fullmatch(key) and key != "base_model_name_or_path")
    }
