"""Sending a model's folder to the Hub, in one commit."""

import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError, RevisionNotFoundError

from qavit_hf.hub import files
from qavit_hf.hub.files import README
from qavit_hf.hub.readme import build_card, read_users_card
from qavit_hf.hub.record import Record, Run, saved_run
from qavit_hf.hub.shim import SHIM_NAME, is_ours, write_shim


@dataclass(frozen=True)
class Destination:
    """Where a push goes. These are the options of every `push_to_hub`.

    Attributes:
        private: Unless this is `False`, a new repository is private and an existing public one is refused. An existing
            repository keeps its visibility.
        revision: The branch, which is made if need be.
        create_pr: Open a pull request in place of committing.
        publish_reference_index: The reference cue's index holds training questions and answers. `True` publishes it,
            and `False` leaves it out. Without either, a model that has one is refused.
    """

    repo_id: str
    private: bool | None = None
    token: str | bool | None = None
    revision: str | None = None
    create_pr: bool = False
    commit_message: str | None = None
    commit_description: str | None = None
    publish_reference_index: bool | None = None

    def __repr__(self) -> str:
        return f"<Destination {self.repo_id}>"  # without the token

    def takes_index(self) -> bool:
        """Whether a reference index is to go there. Raises unless the user has said."""
        if not isinstance(self.publish_reference_index, bool):
            raise ValueError(
                "The reference cue's index holds the questions and answers of the training data, so it is not pushed "
                "unasked. Publish it with --publish-reference-index (`publish_reference_index=True`), or leave it out "
                "with --no-publish-reference-index (`publish_reference_index=False`)."
            )
        return self.publish_reference_index

    def create(self) -> str:
        """Make the repository if there is none, check that a push may write to it, and return its full id."""
        api = HfApi(token=self.token)
        with _plain_errors(self.repo_id):
            repo_id = api.create_repo(self.repo_id, private=self.private is not False, exist_ok=True).repo_id
            # Anyone who can read a repository may open a pull request and push to it.
            if not self.create_pr and not str(self.revision).startswith("refs/pr/"):
                _check_write_access(api, repo_id)
            is_private = api.model_info(repo_id).private
            self._check_replaceable(api, repo_id)
        if self.private is not False and not is_private:
            raise ValueError(
                f"{repo_id} exists and is public. To publish there, pass `private=False` (--public for `qavit push`, "
                "`hub_private_repo=False` for training). Otherwise make it private on the Hub, or choose another name."
            )
        if self.private is False and is_private:
            warnings.warn(f"{repo_id} exists and stays private. Change that in its settings on the Hub.", stacklevel=2)
        return repo_id

    def _check_replaceable(self, api: HfApi, repo_id: str) -> None:
        # A new branch starts from the main one.
        revision = self.revision if self.revision and _has_revision(api, repo_id, self.revision) else None
        present = api.list_repo_files(repo_id, revision=revision)
        if files.CONFIG in present:
            foreign = not is_ours(_remote_config(api, repo_id, revision).get("model_type"))
        else:
            replaced = (files.MODEL_FILE, files.PROCESSOR_FILE)
            foreign = SHIM_NAME not in present and any(kind.fullmatch(name) for kind in replaced for name in present)
        if foreign:
            raise FileExistsError(
                f"{repo_id} holds a model that is not question-aware, and a push would delete its files. Choose "
                "another name, or delete them on the Hub first."
            )


LOCAL_BASE_ERROR = (
    "This peft adapter's base model is not on the Hub, so nobody else could load it. Publish the whole model with "
    "`merge_and_unload().push_to_hub(repo_id)`."
)


class Upload:
    """A checked copy of the files to publish, which later changes to their folder do not reach. Send it once."""

    def __init__(self, sources: dict[str, Path], record: Record | None = None, form: str | None = None) -> None:
        if files.CUE_CONFIG in sources:
            files.check_cue_models(files.read_json(sources[files.CUE_CONFIG]).get("settings", {}))
        self.record, self.form = record, form
        self._temporary = tempfile.TemporaryDirectory(prefix="qavit-upload-")
        self.folder = Path(self._temporary.name)
        self.names = [*sources, SHIM_NAME]
        for name, source in sources.items():
            target = self.folder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            if name.endswith("config.json"):
                target.write_text(files.public_config(source), encoding="utf-8")
            elif name.endswith(".safetensors"):
                _link(source, target)
            else:
                shutil.copyfile(source, target)
        write_shim(self.folder)

    @classmethod
    def of_model(
        cls, folder: Path, weights: Path | None = None, tags: Sequence[str] = (), require_base: bool = True
    ) -> "Upload":
        """The model in `folder`, or with the config and weights of another folder that holds the same model.

        `require_base` rejects a peft adapter that would not load by its name.
        """
        weights = weights or folder
        if require_base and files.form_of(weights) == "adapter" and not files.has_public_base(weights):
            raise ValueError(LOCAL_BASE_ERROR)
        sources = files.model_files(weights) | files.generation_files(folder) | files.processor_files(folder)
        if (folder / "LICENSE").is_file():
            sources["LICENSE"] = folder / "LICENSE"
        record = Record.load(folder)
        if read_users_card(folder / README) or (record is None and (folder / README).is_file()):
            sources[README] = folder / README
        elif record is None and files.CONFIG in sources:
            record = Record.of(files.read_json(sources[files.CONFIG]))
        if record:
            record.cues = files.processor_settings(folder).get("cues", [])
        if record and tags:
            record.run = record.run or Run("")
            record.run.metadata["tags"] = [*record.run.metadata.get("tags", []), *tags]
        return cls(sources, record, files.form_of(weights))

    def send(self, to: Destination) -> CommitInfo:
        """Commit the files, and with them delete what remains of an earlier model."""
        with self._temporary, _plain_errors(to.repo_id):
            if files.REFERENCE_INDEX in self.names and not to.takes_index():
                self.names.remove(files.REFERENCE_INDEX)
            api, repo_id = HfApi(token=to.token), to.create()
            if self.form == "adapter" and not files.read_adapter_base_name(self.folder):
                # transformers reads a Hub adapter's config from the repository that is named as its base.
                file = self.folder / files.ADAPTER_CONFIG
                files.write_json(file, files.read_json(file) | {"base_model_name_or_path": repo_id})
            branch = None if to.revision in (None, "main") or str(to.revision).startswith("refs/") else to.revision
            if branch and not _has_revision(api, repo_id, branch):
                api.create_branch(repo_id, branch=branch, exist_ok=True)
            present = api.list_repo_files(repo_id, revision=to.revision)
            if self.form and (self.record or README in self.names):
                self._write_card(api, repo_id, to, branch, README in present)
            replaced = [files.PROCESSOR_FILE, *([files.MODEL_FILE] if self.form else [])]
            stale = [name for name in present if name not in self.names and any(r.fullmatch(name) for r in replaced)]
            operations: list[Any] = [CommitOperationAdd(name, self.folder / name) for name in self.names]
            return api.create_commit(
                repo_id,
                operations + [CommitOperationDelete(name) for name in stale],
                commit_message=to.commit_message or f"Upload {'model' if self.form else 'processor'}",
                commit_description=to.commit_description,
                revision=to.revision,
                create_pr=to.create_pr,
            )

    def _write_card(self, api: HfApi, repo_id: str, to: Destination, branch: str | None, has_remote_card: bool) -> None:
        """Start from the directory's README, or else the repository's, if somebody wrote or edited it."""
        card = (self.folder / README).read_bytes() if README in self.names else None
        if card is None and has_remote_card:
            file = api.hf_hub_download(repo_id, README, revision=to.revision, cache_dir=self.folder / "cache")
            card = read_users_card(Path(file))
            # The Hub's form for a new repository writes a header and no text.
            if card and card.startswith(b"---") and not card.split(b"---", 2)[-1].strip():
                card = None
        if self.record:
            self.record.complete_licences(to.token)
        (self.folder / README).write_bytes(build_card(card, self.record, str(self.form), repo_id, branch))
        self.names = list(dict.fromkeys([*self.names, README]))


def push_folder(
    folder: str | os.PathLike[str], repo_id: str, *, trained_only: bool = False, **options: Any
) -> CommitInfo:
    """Publish a saved model with its processor and a card, without loading it. Nothing else in the folder is sent.

    Args:
        trained_only: Send the small form. A training run's folder has it in the checkpoint of the same weights.
        options: See `Destination`.
    """
    folder, destination = Path(folder), Destination(repo_id, **options)
    weights = find_trained_only_directory(folder) if trained_only else folder
    if weights is None:
        raise ValueError(
            f"{folder} holds a full model, and no small checkpoint of the same weights. Publish it in full, or train "
            "on a Hub host with `--save-trained-only`."
        )
    return Upload.of_model(folder, weights).send(destination)


def find_trained_only_directory(folder: Path) -> Path | None:
    """`folder` if it holds only trained weights, or else its small checkpoint of the same weights, if it has one."""
    if files.form_of(folder) != "full":
        return folder
    if run := saved_run(folder):
        for checkpoint in sorted(folder.glob("checkpoint-*")):
            other = saved_run(checkpoint)
            if other and other.weights == run.weights and files.form_of(checkpoint) == "small":
                return checkpoint
    return None


def _check_write_access(api: HfApi, repo_id: str) -> None:
    """`create_repo(exist_ok=True)` succeeds for any token that can read an existing repository."""
    try:
        api.auth_check(repo_id, write=True)
    except HfHubHTTPError as error:
        # A server other than huggingface.co may not implement this endpoint.
        if error.response.status_code != 404:
            raise


def _has_revision(api: HfApi, repo_id: str, revision: str) -> bool:
    try:
        api.list_repo_files(repo_id, revision=revision)
    except RevisionNotFoundError:
        return False
    return True


def _remote_config(api: HfApi, repo_id: str, revision: str | None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as cache:
        return files.read_json(Path(api.hf_hub_download(repo_id, files.CONFIG, revision=revision, cache_dir=cache)))


def _link(source: Path, target: Path) -> None:
    """Spare a copy of the weights. A hard link also outlives a checkpoint that is pruned during its upload."""
    try:
        target.hardlink_to(source.resolve())
    except OSError:
        if os.name == "posix":
            target.symlink_to(source.resolve())
        else:
            shutil.copyfile(source, target)


@contextmanager
def _plain_errors(repo_id: str) -> Iterator[None]:
    try:
        yield
    except HfHubHTTPError as error:
        if error.response.status_code in (401, 403):
            raise PermissionError(
                f"The Hub refused to write to {repo_id}. Log in with `hf auth login`, or set HF_TOKEN, with a token "
                "that may write there."
            ) from error
        raise
    except Exception as error:
        # The client wraps a failed file upload, and the HTTP library behind it differs between its releases.
        if any(kind.__name__ == "TransportError" for kind in type(error.__cause__).__mro__ + type(error).__mro__):
            raise ConnectionError(f"The connection failed while pushing to {repo_id}: {error}. Push again.") from error
        raise
