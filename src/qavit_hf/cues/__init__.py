"""Text about an image, for a model to read beside the question: OCR tokens, object tags, and reference answers."""

from qavit_hf.cues.base import Cue
from qavit_hf.cues.catalog import CUES
from qavit_hf.cues.extractor import CueExtractor
from qavit_hf.cues.index import Neighbour, ReferenceIndex
from qavit_hf.cues.objects import Regions

__all__ = ["CUES", "Cue", "CueExtractor", "Neighbour", "ReferenceIndex", "Regions"]
