import pytest
import torch

from torchcb import Context, Spec
from torchcb.oracles import Ridge, ScaledRidge
from torchcb.testing import check_oracle


@pytest.mark.parametrize("spec", [Spec(4, 3), Spec((2, 2), None, 3), Spec(0, 3)], ids=str)
def test_conforms(spec):
    check_oracle(ScaledRidge, spec)


@pytest.mark.parametrize("spec", [Spec(3, 4), Spec(3, 4, 2)], ids=str)
def test_it_equals_ridge_on_the_latest_z_scores_however_the_scales_moved(spec, stream, device):
    x = torch.randn(200, 3, generator=stream).double() * torch.logspace(0, 3, 200)[:, None] + 1e6
    x[:120, 2] = 5
    features = 1e-4 * torch.randn(200, 4, spec.action_features, generator=stream).double()
    context = Context(x, features if spec.action_features else None).to(device)
    action = torch.randint(4, (200,), generator=stream).to(device)
    reward = torch.randn(200, generator=stream).to(device)
    scaled, plain = ScaledRidge(spec, 1).to(device), Ridge(spec, 1).to(device)
    plain.observe_rows = lambda *_: None  # so that its origin stays at 0 too
    for rows in torch.arange(200).split([1, 1, 8, *[10] * 19]):
        scaled.update(context[rows], action[rows], reward[rows])
    z = Context(scaled.of_x(context.x))
    z.action_features = scaled.of_actions(features.to(device)) if spec.action_features else None
    plain.update(z, action, reward)
    assert (z.x.std(0) - 1).abs().max() < 0.35
    torch.testing.assert_close(scaled(context), plain(z))
    torch.testing.assert_close(scaled.width(context), plain.width(z))
