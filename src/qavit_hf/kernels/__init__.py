"""Faster implementations of a host's modules, which `model.set_speedups` installs."""
