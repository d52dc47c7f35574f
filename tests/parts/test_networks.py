import torch
from hypothesis import given
from hypothesis import strategies as st

from lvm_lightning.parts import networks
from lvm_lightning.parts.convolutions import Halving
from lvm_lightning.parts.dense import Dense


@given(st.integers(1, 3), st.integers(1, 70), st.integers(1, 70))
def test_convolutional_networks_fit_any_image(channels, height, width):
    shape = (channels, height, width)
    levels = [2] * len(networks.default_channels(height, width))
    assert networks.conv_encoder(shape, levels, 6, "silu")(torch.rand(2, *shape)).shape == (2, 6)
    assert networks.ConvDecoder(3, levels, shape, "silu")(torch.rand(2, 3)).shape == (2, *shape)


def test_onednn_gives_the_default_layers_values_and_leaves_it_the_derivatives():
    layer, x = Dense(400, 300), torch.randn(17, 400)
    layer.onednn, expected = torch.backends.mkldnn.is_available(), x @ layer.weight.T + layer.bias
    torch.testing.assert_close(torch.autograd.grad(layer(x).sum(), layer.weight)[0], x.sum(0).expand(300, -1))
    with torch.no_grad():
        torch.testing.assert_close(layer(x), expected, atol=1e-4, rtol=0)
        torch.testing.assert_close(torch.func.jvp(layer, (x,), (x,))[1], expected - layer.bias, atol=1e-4, rtol=0)


@given(st.integers(1, 7), st.integers(1, 5), st.integers(1, 5))
def test_the_convolution_gives_the_values_and_gradients_of_torchs_own(channels, height, width):
    layer, results = Halving(2, channels).double(), []
    x = torch.randn(3, 2, height, width, dtype=torch.float64, requires_grad=True)
    for forward in (type(layer).forward, type(layer).__base__.forward):
        y = forward(layer, x)
        with torch.no_grad():
            scored = forward(layer, x)
        results.append([y, scored, *torch.autograd.grad(y.sin().sum(), [x, layer.weight, layer.bias])])
    torch.testing.assert_close(*results)
