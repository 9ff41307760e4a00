"""The model of "Enhancing Textual Cues in Multi-modal Transformers for VQA" (Liu et al., 2021), and its ensemble."""
