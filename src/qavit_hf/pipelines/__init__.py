"""The transformers pipelines."""
