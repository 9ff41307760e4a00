"""Bringing a question into a vision transformer (Ganz et al., 2024, https://arxiv.org/abs/2402.05472)."""
