import pytest
import torch

from qavit_hf.hardware import onednn_is_faster


@pytest.fixture(autouse=True)
def every_kernel(monkeypatch):
    """Use the kernels on tiny models, and on a CPU where they would gain nothing."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")

    def is_faster(dtype):
        return dtype == torch.float32 or onednn_is_faster(dtype)

    for module in ("kernels.linear", "kernels.modules"):
        monkeypatch.setattr(f"qavit_hf.{module}.onednn_is_faster", is_faster)
    for module in ("kernels.attention", "model.base"):
        monkeypatch.setattr(f"qavit_hf.{module}.cpu_attention_is_slow", lambda dtype: True)
    monkeypatch.setattr("qavit_hf.kernels.attention._MIN_FLOAT32_SCORES", 2**8)
