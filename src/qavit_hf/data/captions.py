"""The questions that stand in for a captioning example's missing one."""

import hashlib

CAPTION_PROMPTS = (
    "A short image caption:",
    "A short image description:",
    "A photo of",
    "An image that shows",
    "Write a short description for the image.",
    "Write a description for the photo.",
    "Provide a description of what is presented in the photo.",
    "Briefly describe the content of the image.",
    "Can you briefly explain what you see in the image?",
    "Could you use a few words to describe what you perceive in the photo?",
    "Please provide a short depiction of the picture.",
    "Using language, provide a short account of the image.",
    "Use a few words to illustrate what is happening in the picture.",
)
"""Table 5 of the QA-ViT paper, which takes them from InstructBLIP."""


def caption_prompt(seed: int, key: str | int) -> str:
    """Draw a prompt uniformly. The same seed and key, such as an example's id, give the same one in any process."""
    digest = hashlib.sha256(f"{seed}/{key}".encode(errors="surrogatepass")).digest()
    return CAPTION_PROMPTS[int.from_bytes(digest) % len(CAPTION_PROMPTS)]
