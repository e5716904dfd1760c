import pytest
import torch

from torchcb import Context, Spec
from torchcb.oracles import Kernel
from torchcb.oracles.kernel.ranks import stretch
from torchcb.testing import check_oracle


def trained(x, reward, **options):
    oracle = Kernel(Spec(x.shape[1], 2), **options).to(x.device)
    for rows in torch.arange(len(x), device=x.device).split(20):
        oracle.update(Context(x[rows]), torch.zeros_like(rows), reward[rows])
    return oracle


@pytest.mark.parametrize("spec", [Spec((2, 2), 3), Spec(0, None, 3), Spec(200, 3)], ids=str)
def test_conforms(spec):
    check_oracle(lambda spec: Kernel(spec, capacity=50), spec)


def test_it_finds_the_one_direction_that_matters(stream, device):
    x = torch.randn(600, 10, generator=stream).to(device)
    reward = (x[:, 0] + x[:, 1]).cos()
    errors = trained(x[:400], reward[:400])(Context(x[400:]))[:, 0] - reward[400:]
    assert errors.square().mean() < 0.1 * reward.var()


def test_no_unit_matters(stream):
    x = torch.randn(150, 3, generator=stream).double()
    raw, reward = x * x.new_tensor([1e6, 1e-6, 1]) + x.new_tensor([0, 0, 1e4]), x[:, 0].sin()
    mean, width = trained(x, reward).estimate(Context(x))
    scaled = trained(raw, 1000 * reward - 500).estimate(Context(raw))
    torch.testing.assert_close(scaled, (1000 * mean - 500, 1000 * width), atol=1e-3, rtol=1e-5)


def test_the_width_grows_away_from_the_rows_and_is_the_span_for_an_untried_action(stream):
    x = torch.randn(100, 2, generator=stream)
    width = trained(x, (x[:, 0] > 0).double()).width(Context(torch.tensor([[0.0, 0], [9, 9]])))
    assert 3 * width[0, 0] < width[1, 0]
    assert width[:, 1].tolist() == [1, 1]


@pytest.mark.parametrize("spec", [Spec(2, 3), Spec(2, 3, 2)], ids=str)
def test_the_shortcuts_agree_with_forward(spec, stream):
    x, features = torch.randn(60, 2, generator=stream), torch.randn(60, 3, 2, generator=stream)
    context, action = Context(x, features if spec.action_features else None), torch.arange(60) % 3
    (oracle := Kernel(spec)).update(context, action, x[:, 0] * action)
    torch.testing.assert_close(oracle.estimate(context)[0], oracle(context))
    torch.testing.assert_close(oracle.played(context, action), oracle(context)[range(60), action])


@pytest.mark.parametrize(("columns", "actions"), [(3, 40), (130, 12)])
def test_many_actions_asked_together_answer_as_each_does_alone(columns, actions, stream):
    oracle, twin = (Kernel(Spec(columns, actions), capacity=150) for _ in range(2))
    odds, queries = 0.5 ** torch.arange(11.0), Context(torch.randn(12, columns, generator=stream))
    for size in (1, 2, 30, 3, 1, 60, 9, 200, 20, 1, 30):
        context = Context(torch.randn(size, columns, generator=stream))
        action = odds.multinomial(size, replacement=True, generator=stream)
        before = oracle.played(context, action)
        torch.testing.assert_close(oracle.absorb(context, action, context.x[:, 0].double()), before)
        with torch.inference_mode():
            means, widths = oracle.estimate(queries)
        ranks = oracle.ranks(queries.x.double())
        alone = [m.posterior(stretch(ranks, m.metric), oracle.prior) for m in oracle.models]
        expected, variances = torch.stack(alone, 2)
        torch.testing.assert_close(means, expected)
        torch.testing.assert_close(widths, variances.sqrt() * oracle.rewards.span)
        twin.load_state_dict(oracle.state_dict())
        assert torch.equal(twin.width(queries), widths)


def test_a_cast_to_float32_changes_nothing(stream, unchanged):
    x = torch.randn(40, 2, generator=stream)
    with unchanged(oracle := trained(x, x[:, 0])):
        oracle.float()


@pytest.mark.parametrize(
    ("name", "value"), [("noise", -1), ("capacity", 0), ("capacity", 10**5), ("spec", Spec(0, 3))]
)
def test_bad_settings_are_refused(name, value):
    with pytest.raises(ValueError, match=f"{name}: "):
        Kernel(**{"spec": Spec(2, 3), name: value})


def test_it_takes_features_that_carry_gradients(stream):
    x = torch.randn(30, 2, generator=stream)
    contexts, widths = (Context(x), Context(x.clone().requires_grad_())), []
    for context in contexts:
        oracle = Kernel(Spec(2, 3))
        oracle.update(context, torch.arange(30) % 3, x[:, 0])
        widths.append(oracle.width(context))
    assert torch.equal(*widths)
