"""What both pipelines share: loading, options and saving."""

import copy
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, Pipeline, PreTrainedModel, ProcessorMixin

from qavit_hf.cue_vqa.configuration import CueVQAConfig
from qavit_hf.hardware import default_dtype
from qavit_hf.hub import push_folder
from qavit_hf.images import TIMEOUT
from qavit_hf.inference.predictor import Predictor
from qavit_hf.inference.requests import Request, Result
from qavit_hf.model.building import retrofit
from qavit_hf.model.configuration import QAViTConfig
from qavit_hf.model.generation import check_top_k, flatten_generation_config
from qavit_hf.model.speedups import use_int8
from qavit_hf.pipelines.inputs import Row, Rows
from qavit_hf.processing.chat import Chat
from qavit_hf.processing.settings import with_tiling

# The options of preprocessing, of the forward pass and of postprocessing.
Parameters = tuple[dict[str, Any], dict[str, Any], dict[str, Any]]

_GENERATE_ARGUMENTS = {
    *(name for name in vars(GenerationConfig()) if not name.startswith("_")),
    *("generation_config", "logits_processor", "prefix_allowed_tokens_fn", "stopping_criteria", "streamer"),
    "question_strength",
}


class PredictorPipeline(Pipeline):
    """A pipeline over a `Predictor`.

    The base class would preprocess each input separately and pad the results. Here the processor gets a whole batch,
    so an image is decoded once for all its questions, and the host's padding rules hold.
    """

    _load_processor = True
    _load_image_processor = _load_feature_extractor = _load_tokenizer = False
    _pipeline_calls_generate = False

    def __init__(self, model: PreTrainedModel, processor: ProcessorMixin | None = None, **kwargs: Any) -> None:
        if processor is None:
            raise ValueError("A loaded model needs its processor: `pipeline(task, model=model, processor=processor)`.")
        if not isinstance(model.config, QAViTConfig | CueVQAConfig):
            warnings.warn(
                f"{model.config.model_type} is a stock model: its tower does not see the question.", stacklevel=3
            )
            flags = [(weight, weight.requires_grad) for weight in model.parameters()]
            model, processor = retrofit(model, processor, fusion="none")
            # The caller may train the stock model afterwards.
            for weight, requires_grad in flags:
                weight.requires_grad_(requires_grad)
        model.check_processor(processor)
        if settings := {name: kwargs.pop(name) for name in processor.setting_names() if name in kwargs}:
            processor = copy.copy(processor)
            processor.update(**with_tiling(settings))
        int8 = kwargs.pop("int8", None)
        for name in ("local_files_only", "trust_remote_code"):
            kwargs.pop(name, None)
        if kwargs.get("device") is None and model.device.type != "cpu" and not hasattr(model, "hf_device_map"):
            kwargs["device"] = model.device
        Pipeline.__init__(self, model, processor=processor, **kwargs)
        # Loading chose the dtype for the default device, without knowing `device`.
        is_automatic = kwargs.get("dtype") == "auto" and not getattr(model, "is_quantized", False)
        if is_automatic and model.dtype == default_dtype() == torch.bfloat16 != default_dtype(self.device):
            model.to(torch.float32)
        if int8 is not None:
            use_int8(self.model, int8)
        self._predictor = Predictor(self.model, self.processor)

    def _sanitize_parameters(
        self,
        top_k: int | None = None,
        timeout: float | None = None,
        brief: bool | None = None,
        cues: object = None,
        generate_kwargs: Mapping[str, Any] | None = None,
        padding: object = None,
        truncation: object = None,
        num_workers: int | None = None,
        **kwargs: Any,
    ) -> Parameters:
        if unknown := kwargs.keys() - _GENERATE_ARGUMENTS:
            hint = " Pass it to `pipeline(...)`." if min(unknown) in self.processor.setting_names() else ""
            raise TypeError(f"Unknown pipeline option {min(unknown)!r}.{hint}")
        if top_k is not None:
            check_top_k(top_k)
        named = {"answer_count": top_k, "timeout": timeout, "brief": brief, "cues": cues}
        groups = (named, generate_kwargs or {}, kwargs)
        return {}, {name: value for group in groups for name, value in group.items() if value is not None}, {}

    def _merge_options(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Return the call's options over the pipeline's."""
        defaults = flatten_generation_config(self._forward_params)
        overrides = flatten_generation_config(self._sanitize_parameters(**kwargs)[1])
        if "max_length" in overrides:
            # `generate` would prefer this limit.
            defaults.pop("max_new_tokens", None)
        return {"timeout": TIMEOUT} | defaults | overrides

    def preprocess(
        self, rows: Rows, read_chat: Callable[[Row], Chat], options: Mapping[str, Any]
    ) -> list[Request] | Iterator[Request]:
        """Return a request for each row, whose `tag` is the row's question."""
        options = {name: value for name, value in options.items() if name != "timeout"}
        brief, top_k = options.pop("brief", True), options.pop("answer_count", 1)
        if (cues := options.pop("cues", None)) is not None:
            rows = rows.attach_cues(cues)

        def create_request(index: int, row: Row) -> Request:
            name = "" if rows.container == "one" else f"Input {index}"
            try:
                chat = read_chat(row)
            except ValueError as error:
                raise (ValueError(f"{name}: {error}") if name else error) from None
            # A data set's rows may have cues that this model does not read.
            row_cues = row.cues if cues is not None or self.processor.cues else None
            return Request(chat, brief, top_k, options, row_cues, name=name, tag=row.question)

        requests = (create_request(index, row) for index, row in enumerate(rows.items))
        return list(requests) if isinstance(rows.items, list) else requests

    def _forward(
        self, requests: list[Request] | Iterator[Request], batch_size: int | None, timeout: float
    ) -> Iterator[Result]:
        if self._predictor.model is not self.model or self._predictor.processor is not self.processor:
            self._predictor = Predictor(self.model, self.processor)
        batch_size = self._batch_size if batch_size is None else batch_size
        results = self._predictor.predict(requests, batch_size, timeout=timeout)

        def get_next_result() -> Result | None:
            with self.device_placement():
                return next(results, None)

        return iter(get_next_result, None)

    def save_pretrained(self, save_directory: str | Path, **kwargs: Any) -> None:
        """Save the model and its processor. The base class would copy this source file, and omit the processor."""
        self.model.save_pretrained(save_directory, **{"processor": self.processor} | kwargs)

    def push_to_hub(self, repo_id: str, **options: Any) -> Any:
        """Publish as the model does. The base class, or peft, would make a public repository."""
        if not hasattr(self.model, "get_base_model"):
            return self.model.push_to_hub(repo_id, processor=self.processor, **options)
        with tempfile.TemporaryDirectory() as directory:
            self.save_pretrained(directory)
            return push_folder(directory, repo_id, **options)
