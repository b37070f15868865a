"""Prometheus metrics. No label takes its value from a request."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from offramp.format.metadata import StageInfo
from offramp.server.sampling import WINDOW, Sampler

RECENT_IMAGES = 1000
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_AUDIT_GAUGES = {
    "images": f"Images that the other audit metrics are of: the last {WINDOW} that were sampled.",
    "changed": "Share whose early answer is not the last exit's.",
    "within_alpha": "1 or 0, or NaN if the images are too few to say.",
    "alarm": "1 if the promise may not hold for these images.",
}


class Metrics:
    def __init__(self, stages: Sequence[StageInfo]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "offramp_requests", "Requests to classify, by status.", ["status"], registry=registry
        )
        self.request_seconds = Histogram(
            "offramp_request_seconds",
            "From a successful request's headers to its response.",
            buckets=_SECONDS,
            registry=registry,
        )
        self.batch_size = Histogram(
            "offramp_batch_size",
            "Images that entered the cascade together.",
            buckets=[2**power for power in range(9)],
            registry=registry,
        )
        self.queued = Gauge(
            "offramp_queued_images", "Images accepted and not yet answered.", registry=registry
        )
        self.rejected = Counter("offramp_rejected_images", "Images rejected.", registry=registry)
        images = Counter("offramp_images", "Images answered.", ["exit"], registry=registry)
        seconds = Histogram(
            "offramp_image_seconds",
            "From an image's acceptance to its answer.",
            ["exit"],
            buckets=_SECONDS,
            registry=registry,
        )
        calibrated = Gauge(
            "offramp_calibrated_exit_share",
            "Share of the calibration images that left here.",
            ["exit"],
            registry=registry,
        )
        recent = Gauge(
            "offramp_exit_share",
            f"Share of the last {RECENT_IMAGES} images that left here.",
            ["exit"],
            registry=registry,
        )
        self._recent: deque[int] = deque(maxlen=RECENT_IMAGES)
        self._by_stage = [(images.labels(s.stage), seconds.labels(s.stage)) for s in stages]
        for index, stage in enumerate(stages):
            calibrated.labels(stage.stage).set(stage.share)
            recent.labels(stage.stage).set_function(partial(self._recent_share, index))

    def count_answer(self, stage: int, seconds: float) -> None:
        """`stage` counts from 0."""
        images, latency = self._by_stage[stage]
        images.inc()
        latency.observe(seconds)
        self._recent.append(stage)

    def _recent_share(self, stage: int) -> float:
        return self._recent.count(stage) / len(self._recent) if self._recent else math.nan


class AuditCollector(Collector):
    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler

    def collect(self) -> Iterator[GaugeMetricFamily]:
        result = self._sampler.result() or {"images": 0, "alarm": False, "shifts": {}}
        for name, meaning in _AUDIT_GAUGES.items():
            value = result.get(name)
            yield GaugeMetricFamily(
                f"offramp_audit_{name}", meaning, math.nan if value is None else float(value)
            )
        shifts = GaugeMetricFamily("offramp_audit_shift", "From 0 to 1.", labels=["measure"])
        for name, shift in result["shifts"].items():
            shifts.add_metric([name], shift["distance"])
        yield shifts
