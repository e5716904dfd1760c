"""The agents, oracles, reductions and learners to time, found in the packages' exports."""

from dataclasses import dataclass, replace
from inspect import signature
from types import ModuleType
from typing import Any

from torch import nn

from torchcb import Agent, Oracle, Spec, SquareCB, agents, envs, oracles, reduction
from torchcb.envs import Environment

#: The problem for those that cannot play a vector x with K plain actions, or are not meant to.
PROBLEMS = {
    "SpannerIGW": envs.Sphere,
    "Reduction": envs.Sphere,
    "BatchedReduction": envs.Sphere,
    "KnownReduction": envs.FiniteContexts,
    "ProductReduction": envs.Product,
}
#: Those that are timed on actions with features as well.
ALSO_ON_SETS = ("LinUCB", "LinTS", "SquareCB, Ridge", "SquareCB, MLP", "SquareCB, Blend")


def exported(package: ModuleType, kind: type) -> list[type]:
    """The subclasses of `kind` that a package exports."""
    values = dict.fromkeys(getattr(package, name) for name in package.__all__)
    return [v for v in values if isinstance(v, type) and issubclass(v, kind) and v is not kind]


@dataclass(frozen=True)
class Subject:
    """An agent at its default settings, its parts, and the kind of problem that it plays."""

    agent: type[Agent]
    oracle: type[Oracle] | None = None
    learner: type[reduction.Learner] | None = None
    problem: type[Environment] = envs.Linear

    @property
    def name(self) -> str:
        return ", ".join(part.__name__ for part in (self.agent, self.oracle, self.learner) if part)

    def build(self, env: Environment, horizon: int) -> Agent:
        spec, options = replace(env.spec, horizon=horizon), self.options(env)
        if self.oracle:
            return self.agent(self.oracle(spec=spec, **oracle_options(self.oracle, spec)))
        return self.agent(spec, **options, **{"learner": self.learner()} if self.learner else {})

    def options(self, env: Environment) -> dict[str, Any]:
        """What the agent cannot be built without."""
        if self.agent is reduction.KnownReduction:
            return {"support": env.support}
        return {}


def oracle_options(oracle: type[Oracle], spec: Spec) -> dict[str, Any]:
    """What the oracle cannot be built without."""
    if oracle is oracles.Neural:
        layers = nn.Linear(spec.features, 64), nn.ReLU(), nn.Linear(64, spec.actions)
        return {"module": nn.Sequential(*layers)}
    if oracle is oracles.Mixture:
        return {"oracles": [oracles.Ridge(spec), oracles.ScaledRidge(spec)]}
    return {}


def find_subjects() -> dict[str, Subject]:
    """Every agent, over Ridge if it takes an oracle; every oracle; and every learner."""
    found = []
    for agent in exported(agents, Agent) + exported(reduction, Agent):
        oracle = oracles.Ridge if "oracle" in signature(agent).parameters else None
        found.append(Subject(agent, oracle, problem=PROBLEMS.get(agent.__name__, envs.Linear)))
    for learner in exported(reduction, reduction.Learner):
        if learner is not reduction.ArmThompson:  # the default
            found.append(Subject(reduction.Reduction, learner=learner, problem=envs.Sphere))
    found += [Subject(SquareCB, oracle) for oracle in exported(oracles, Oracle)]
    named = {subject.name: subject for subject in found}
    on_sets = {f"{name}, sets": replace(named[name], problem=envs.Sphere) for name in ALSO_ON_SETS}
    return named | on_sets
