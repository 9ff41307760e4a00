"""The cues, by name."""

from qavit_hf.cues.base import Cue
from qavit_hf.cues.objects import ObjectCue
from qavit_hf.cues.ocr import OcrCue
from qavit_hf.cues.reference import ReferenceCue

CUES: dict[str, type[Cue]] = {"ocr": OcrCue, "objects": ObjectCue, "reference": ReferenceCue}
