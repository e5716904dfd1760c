"""Logs of decisions, off-policy evaluation, and a ledger for rewards that come late."""

from torchcb.logs import estimators, intervals
from torchcb.logs.evaluation import evaluate
from torchcb.logs.formats.wabbit import parse_vw
from torchcb.logs.learning import warm_start
from torchcb.logs.log import Log
from torchcb.logs.report import Estimate, Evaluation
from torchcb.serving.ledger import Ledger

__all__ = [
    "Estimate",
    "Evaluation",
    "Ledger",
    "Log",
    "estimators",
    "evaluate",
    "intervals",
    "parse_vw",
    "warm_start",
]
