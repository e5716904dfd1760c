"""The server's figures, for Prometheus."""

import time
from collections import Counter
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from torchcb.serving.ledger import Ledger

ROUTES = ("/decide", "/reward")
BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
#: By each key of `Ledger.status`, a metric's name and its meaning.
COUNTERS = {
    "decisions": ("decisions", "Decisions made"),
    "rewarded": ("decisions_rewarded", "Decisions settled with a reward"),
    "defaulted": ("decisions_defaulted", "Decisions settled with the default reward"),
    "refused": ("decisions_refused", "Decisions that the agent could not learn from"),
    "followed": ("decisions_followed", "Decisions taken from other replicas' logs"),
    "ignored": ("rewards_ignored", "Rewards that were repeats, late or for unknown ids"),
    "late": ("rewards_late", "Rewards that were late or for unknown ids"),
}
GAUGES = {
    "pending": ("pending", "Decisions that are not yet settled"),
    "backlog": ("backlog", "Pending decisions whose windows have closed"),
    "learned": ("learned", "Rewards that the live agent has learned"),
    "reward": ("reward", "The sum of the settled decisions' rewards, which may fall"),
}


class Metrics(Collector):
    """The ledger's status when asked, and what `Timed` has seen."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.registry = ledger, CollectorRegistry()
        self.responses: Counter[tuple[str, int]] = Counter()
        meaning = "From a request's head to its response"
        seconds = Histogram(
            "torchcb_request_seconds", meaning, ["route"], registry=self.registry, buckets=BUCKETS
        )
        self.seconds = {route: seconds.labels(route) for route in ROUTES}
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def add(self, route: str, code: int, seconds: float) -> None:
        self.responses[route, code] += 1
        self.seconds[route].observe(seconds)
        if route == "/decide" and self.ledger.dashboard:
            self.ledger.dashboard.timings.append(seconds)

    def collect(self) -> Iterator[Metric]:
        status = self.ledger.status
        for family, names in ((CounterMetricFamily, COUNTERS), (GaugeMetricFamily, GAUGES)):
            for key, (name, meaning) in names.items():
                yield family(f"torchcb_{name}", meaning, status[key])
        responses = CounterMetricFamily("torchcb_responses", "By status", labels=["route", "code"])
        for (route, code), count in self.responses.items():
            responses.add_metric([route, str(code)], count)
        yield responses


class Timed:
    """Counts and times the responses to `ROUTES`."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self.app, self.metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, route = time.perf_counter(), scope.get("path", "")

        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                self.metrics.add(route, message["status"], time.perf_counter() - start)
            await send(message)

        await self.app(scope, receive, counting if route in ROUTES else send)
