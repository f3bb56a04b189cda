"""The time inside the monitor's own code on the reference workload, for costs too small for paired runs to resolve.

It leaves out the function mode's pass over each call, and what the work does to the caches.
"""

import contextlib
import statistics
import time

from workloads import NEVER, Training, monitored, reference

from internal_metrics import Monitor
from internal_metrics.compat.patching import intercept
from internal_metrics.core.collector import Collector
from internal_metrics.hooks import gradient_probes
from internal_metrics.hooks.channel import Channel
from internal_metrics.hooks.site import Hook

ENTRANCES = {
    Hook: ["__call__"],
    Channel: ["deliver"],
    gradient_probes: ["probe_gradient"],
    Collector: ["gradients_final"],
    Monitor: ["begin_step", "end_step", "latest"],
}


class Stopwatch:
    def __init__(self):
        self.seconds, self.running = 0.0, False

    def __call__(self, function, *args, **kwargs):
        if self.running:
            return function(*args, **kwargs)
        self.running, start = True, time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            self.running, self.seconds = False, self.seconds + time.perf_counter() - start


if __name__ == "__main__":
    for preset, interval in [("light", NEVER), ("standard", NEVER), ("light", 1), ("standard", 1), ("full", 1)]:
        with contextlib.ExitStack() as stack:
            step, watch, samples = monitored(stack, Training(reference()), preset, interval), Stopwatch(), []
            for cls, names in ENTRANCES.items():
                for name in names:
                    stack.enter_context(intercept(getattr(cls, name), watch))
            for _ in range(17):
                watch.seconds, start = 0.0, time.perf_counter()
                step()
                samples.append((watch.seconds, watch.seconds / (time.perf_counter() - start - watch.seconds)))
        seconds, share = (statistics.median(column) for column in zip(*samples[2:], strict=True))
        kind = "sampled" if interval == 1 else "not sampled"
        print(f"{preset}, {kind}: {seconds * 1000:.1f} ms, {share:.2%} of the rest of the step", flush=True)
