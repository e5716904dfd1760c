"""The Triton kernels against the torch search. test_g.py runs through them too, on a Hopper GPU."""

import pytest
import torch
from torch.testing import assert_close

from torchcb.reduction import best_actions, expected_best_action, g

pytestmark = pytest.mark.cuda


@pytest.fixture
def check(monkeypatch):
    if not g._load_kernels(torch.device("cuda")):
        pytest.skip("the kernels need a Hopper GPU, Triton and a C compiler")

    def check(thetas, sets, mask=None, weights=None):
        def run():
            return best_actions(thetas, sets, mask), expected_best_action(
                thetas, sets, mask, weights
            )

        assert g._kernels(thetas, sets)
        fused = run()
        with monkeypatch.context() as patch:
            patch.setattr(g, "_load_kernels", lambda device: None)
            assert_close(fused, run(), rtol=0, atol=16 * torch.finfo(sets.dtype).eps)

    return check


@pytest.fixture
def normal():
    generator = torch.Generator("cuda").manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, device="cuda")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "shape", [(1, 999, 3, 1), (999, 1, 128, 33), (257, 129, 70, 64), (65, 63, 9, 128)]
)
def test_odd_shapes_masks_weights_and_ties(shape, dtype, check, normal):
    count, size, actions, features = shape
    thetas, sets = normal(count, features).to(dtype), normal(size, actions, features).to(dtype)
    mask = normal(size, actions) > 0
    mask[:, -1] = True
    check(thetas, sets, mask, normal(size).abs())
    check(thetas.round() * 0.3, sets.round() * 0.1, mask, normal(size).abs())


def test_strided_inputs(check, normal):
    mask = normal(9, 300).T > 0
    mask[:, 4] = True
    check(normal(16, 70).T, normal(16, 9, 600).permute(2, 1, 0)[::2], mask, normal(600).abs()[::2])


@pytest.mark.parametrize("features", [5, 16, 64])
def test_tensor_cores_lose_no_close_call(features, check, normal):
    spread = torch.logspace(-7, -2, 1000, device="cuda")[:, None, None]
    sets = normal(1000, 1, features) + spread * normal(1000, 8, features)
    check(normal(500, features), sets)
    check(normal(500, features).abs(), sets.abs() / 4)  # truncation errors all point one way


def test_offsets_beyond_int32(check, normal):
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GB of free GPU memory")
    sets = normal(2**19 + 100, 64, 64)
    weights = torch.arange(len(sets), device="cuda") >= 2**19
    check(normal(3, 64), sets, weights=weights)
    check(normal(3, 64), sets[:: 2**12])
