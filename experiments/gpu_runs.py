"""When does a GPU pay? Whole runs of `torchcb.train`, on CUDA and on one CPU thread.

python experiments/gpu_runs.py
"""

import tempfile
from dataclasses import replace

import torch

import torchcb
from torchcb import SquareCB, envs, oracles

RUNS = {
    "`Reduction`, Sphere, d = 20": (torchcb.Reduction, envs.Sphere(20, 10), 100_000),
    "`BatchedReduction`, Sphere, d = 20": (torchcb.BatchedReduction, envs.Sphere(20, 10), 100_000),
    "SquareCB, `oracles.default`": (lambda s: SquareCB(oracles.default(s)), envs.Nonlinear(), 5000),
    "SquareCB, MLP (128, 128)": (lambda s: SquareCB(oracles.MLP(s)), envs.Nonlinear(), 5000),
    "SquareCB, MLP (1024, 1024)": (
        lambda s: SquareCB(oracles.MLP(s, hidden=(1024, 1024), minibatch=256)),
        envs.Nonlinear(),
        1000,
    ),
}


def run(make, env, rounds, device):
    with tempfile.TemporaryDirectory() as out:
        return torchcb.train(
            make(replace(env.spec, horizon=rounds)), env, rounds, out, device=device
        )


def main():
    torch.set_num_threads(1)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Run | Rounds | CUDA, s | CPU, s | Regret on CUDA | Regret on the CPU |")
    print("|---|---|---|---|---|---|")
    for name, (make, env, rounds) in RUNS.items():
        run(make, env, rounds // 10, "cuda")  # loads and compiles the kernels
        gpu, cpu = run(make, env, rounds, "cuda"), run(make, env, rounds, "cpu")
        print(
            f"| {name} | {rounds:,} | {gpu.seconds:.1f} | {cpu.seconds:.1f} "
            f"| {gpu.regret:,.0f} | {cpu.regret:,.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
