"""What `/metrics` gives."""

from __future__ import annotations

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_BUCKETS = (0.0005, 0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.064, 0.25, 1)


class Metrics:
    """One server's counters and gauges, in a Prometheus registry of its own."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"hopline_{name}", meaning, labels, registry=registry)

        self.streams = Gauge("hopline_streams", "Streams that hold a slot.", registry=registry)
        self.slots = Gauge("hopline_slots", "Streams that would fit in all.", registry=registry)
        self.ready = Gauge("hopline_ready", "1 if a newcomer would be let in.", registry=registry)
        self.hops = counter("hops", "Hops run.")
        self.late_hops = counter("late_hops", "Hops not ready within a hop of being due.")
        self.bad_samples = counter("bad_samples", "NaN and infinite values, in closed streams.")
        self.closed = counter("connections_closed", "Connections, by why they ended.", "reason")
        self.hop_seconds = Histogram(
            "hopline_hop_seconds",
            "From when a packet was due until its output is ready.",
            buckets=_BUCKETS,
            registry=registry,
        )
