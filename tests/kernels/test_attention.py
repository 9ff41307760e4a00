"""The CPU kernels on their own, at sizes that take several parts."""

import pytest
import torch
from torch import nn

from qavit_hf.kernels.attention import compute_attention
from qavit_hf.kernels.dropout import FastDropout
from qavit_hf.subclassing import add_mixin

TOLERANCE = {torch.bfloat16: 0.02, torch.float32: 1e-5}


def with_gradients(function, inputs, direction):
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    output = function(*leaves)
    return [output, *torch.autograd.grad(output, leaves, direction.to(output))]


def assert_near(ours, expected, dtype):
    for found, wanted in zip(ours, expected, strict=True):
        assert (found - wanted).norm() < TOLERANCE[dtype] * wanted.norm()


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize(("heads", "tokens", "keys"), [(2, 5, 9), (5, 1024, 1000), (3, 300, 311)])
def test_attention_and_its_gradients_match_torch(heads, tokens, keys, extras, dtype):
    torch.manual_seed(0)
    inputs = [torch.randn(2, size, heads, 8).transpose(1, 2).to(dtype) for size in (tokens, keys, keys)]
    direction, bias = torch.randn(2, tokens, heads * 8), torch.randn(heads, tokens, keys).to(dtype)
    visible = torch.stack([torch.arange(keys) >= 0, torch.arange(keys) % 3 != 1])

    def run(query, key, value):
        options = {"key_mask": visible, "scale": 0.5, "bias": bias.to(query)} if extras else {}
        return compute_attention(query, key, value, use_kernel=use_kernel, **options)

    use_kernel = True
    actual = with_gradients(run, inputs, direction)
    use_kernel = False
    assert_near(actual, with_gradients(run, [tensor.float() for tensor in inputs], direction), dtype)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("tokens", [40, 260])
def test_attention_drops_its_rate_and_differentiates_through_the_same_mask(tokens, dtype):
    torch.manual_seed(0)
    inputs = [torch.randn(2, 3, tokens, 8).to(dtype) for _ in range(3)]
    direction = torch.randn(2, tokens, 24)

    def dropping(query, key, value):
        torch.manual_seed(1)
        return compute_attention(query, key, value, use_kernel=True, dropout=0.25)

    # With an identity for its values, attention returns its weights.
    square = torch.zeros(2, 3, tokens, tokens, dtype=dtype)
    kept = dropping(square, square, square + torch.eye(tokens, dtype=dtype)).unflatten(2, (3, -1)).transpose(1, 2) != 0
    assert kept.float().mean() == pytest.approx(0.75, abs=0.02)
    assert (kept[0] & kept[1]).float().mean() == pytest.approx(0.75**2, abs=0.03)

    def plain(query, key, value):
        return ((query @ key.mT / 8**0.5).softmax(-1) * kept / 0.75 @ value).transpose(1, 2).flatten(2)

    expected = with_gradients(plain, [tensor.float() for tensor in inputs], direction)
    assert_near(with_gradients(dropping, inputs, direction), expected, dtype)


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_dropout_is_seeded_unbiased_and_its_own_gradient(dtype):
    layer, ones = nn.Dropout(0.2), torch.ones(301, 67, dtype=dtype).T
    add_mixin(layer, FastDropout)
    torch.manual_seed(0)
    output, gradient = with_gradients(layer, [ones], torch.ones(67, 301))
    other = layer(ones)
    torch.manual_seed(0)
    assert torch.equal(layer(ones), output)
    assert output.unique().tolist() == [0, 1.25]
    assert output.float().mean().item() == pytest.approx(1, abs=0.02)
    assert torch.equal(gradient, output)
    assert not torch.equal(other, output)
