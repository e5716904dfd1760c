"""Your own oracle. Run this file, or pass --oracle custom_oracle.OnlineLinear from its folder."""

import torch

import torchcb


class OnlineLinear(torchcb.Oracle):
    def __init__(self, spec: torchcb.Spec, lr: float = 0.02) -> None:
        super().__init__(spec)
        self.lr, self.net = lr, torch.nn.Linear(spec.size, spec.actions)
        self.optimizer = torch.optim.Adam(self.net.parameters(), lr)

    def forward(self, context: torchcb.Context) -> torch.Tensor:
        return self.net(context.x)

    def update(self, context: torchcb.Context, action: torch.Tensor, reward: torch.Tensor) -> None:
        predicted = self(context).gather(1, action[:, None])[:, 0]
        self.optimizer.zero_grad()
        torch.nn.functional.mse_loss(predicted, reward).backward()
        self.optimizer.step()


if __name__ == "__main__":
    torchcb.testing.check_oracle(OnlineLinear)
    env = torchcb.envs.Linear()
    print(torchcb.train(torchcb.SquareCB(OnlineLinear(env.spec)), env, rounds=20_000))
