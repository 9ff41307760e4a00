"""The `visual-question-answering` pipeline."""

from typing import Any

from qavit_hf.inference.requests import Result
from qavit_hf.pipelines.base import PredictorPipeline
from qavit_hf.pipelines.inputs import read_pairs, read_rows
from qavit_hf.processing.chat import Chat

DEFAULT_HOST = "HuggingFaceTB/SmolVLM-256M-Instruct"


class VisualQuestionAnsweringPipeline(PredictorPipeline):
    """Answers questions about images.

    ```python
    vqa = pipeline("visual-question-answering", model="out")
    vqa(image="street.jpg", question="What does the sign say?")  # [{"answer": "stop", "score": 0.93}]
    ```
    """

    def __call__(self, image: Any = None, question: Any = None, *, batch_size: int | None = None, **kwargs: Any) -> Any:
        """Answer one question or many.

        Args:
            image: Anything that `load_image` reads, or several. Without `question`: a dict with `image` and
                `question`, or a list, generator or data set of them.
            question: A question, or several. One image or one question serves all of the other; two lists pair up.
            kwargs: `top_k`, the number of distinct answers; `brief=False` for a full sentence; `timeout` for
                downloads; `cues`, such as `{"ocr": ["STOP"]}` or a list of those, to use in place of extracting them;
                `question_strength`; and any option of `generate`, also within `generate_kwargs`.

        Returns:
            For one question, a list of `{"answer", "score"}`, the likeliest first. For several, a list of those; for
            a generator, or a data set of dicts, an iterator over them.
        """
        options = self._merge_options(kwargs)
        rows = read_rows(image, "question") if question is None else read_pairs(image, question, options["timeout"])
        requests = self.preprocess(rows, lambda row: Chat.of_question(row.question, row.image), options)
        return rows.collect_results(map(self.postprocess, self._forward(requests, batch_size, options["timeout"])))

    def postprocess(self, result: Result) -> list[dict[str, str | float]]:
        return [{"answer": answer.text, "score": answer.score} for answer in result.answers]
