"""The question-aware models, their configs and their processor."""
