"""Answering one batch through the predictor, as the reference for its adapters."""

from qavit_hf.inference.predictor import Predictor
from qavit_hf.inference.requests import Request
from qavit_hf.processing.chat import Chat


def predict_answers(model, processor, images, questions, brief=True, top_k=1, **options):
    briefs = brief if isinstance(brief, list) else [brief] * len(questions)
    rows = zip(questions, images, briefs, strict=True)
    requests = [Request(Chat.of_question(question, image), brief, top_k, options) for question, image, brief in rows]
    return [result.answers for result in Predictor(model, processor).predict(requests, len(requests))]
