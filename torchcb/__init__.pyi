"""The top-level names. `__init__.py` loads them from this list, which editors and mypy read too."""

from . import agents as agents
from . import cli as cli
from . import envs as envs
from . import functional as functional
from . import logs as logs
from . import oracles as oracles
from . import reduction as reduction
from . import testing as testing
from . import training as training
from .agents import EXP4 as EXP4
from .agents import FALCON as FALCON
from .agents import UCB as UCB
from .agents import Agent as Agent
from .agents import Boltzmann as Boltzmann
from .agents import EpsilonGreedy as EpsilonGreedy
from .agents import ExploreFirst as ExploreFirst
from .agents import FastCB as FastCB
from .agents import Greedy as Greedy
from .agents import LinTS as LinTS
from .agents import LinUCB as LinUCB
from .agents import PolicyEpsilonGreedy as PolicyEpsilonGreedy
from .agents import PolicyExploreFirst as PolicyExploreFirst
from .agents import SpannerIGW as SpannerIGW
from .agents import SquareCB as SquareCB
from .agents import Thompson as Thompson
from .agents import Uniform as Uniform
from .bandit import Bandit as Bandit
from .core import Context as Context
from .core import Decision as Decision
from .core import Spec as Spec
from .logs import Ledger as Ledger
from .logs import Log as Log
from .logs import evaluate as evaluate
from .logs import warm_start as warm_start
from .oracles import Oracle as Oracle
from .reduction import BatchedReduction as BatchedReduction
from .reduction import KnownReduction as KnownReduction
from .reduction import ProductReduction as ProductReduction
from .reduction import Reduction as Reduction
from .storage.saving import load as load
from .storage.saving import save as save
from .sweeps import report as report
from .sweeps import sweep as sweep
from .training import train as train

__version__: str
