"""A CUDA graph's replay trains without running any hook. Say so, rather than count too little."""

from ..hooks.channel import Channel
from ..hooks.events import FORWARD_EVENTS, AttentionEvent
from ..hooks.types import Unreadable
from .collector import Collector

_REPLAYED = "a step trained without a forward pass that the hooks saw, as when a CUDA graph is replayed"


class ReplayCheck:
    """Other graphs may be replayed in a step too, such as an inference engine's, so a replay alone proves nothing."""

    def __init__(self, channel: Channel, collector: Collector) -> None:
        self._channel, self._collector = channel, collector
        self._ever_saw_forward = False

    def check_step(self) -> None:
        """As a step ends, mark as absent whatever a replay may have hidden."""
        channel, collector, training = self._channel, self._collector, self._collector.context.training
        self._ever_saw_forward |= channel.saw_forward
        replayed = training.replayed_graph and (channel.saw_capture or not channel.saw_forward)
        if replayed or (training.optimizer_stepped and self._ever_saw_forward and not channel.saw_forward):
            channel.advise(f"{_REPLAYED}, so that step's forward metrics are absent, and tokens/total from then on")
            collector.fail(FORWARD_EVENTS, "", Unreadable(_REPLAYED))
        elif training.replayed_graph and (layers := collector.silent_attention_layers()):
            channel.advise(f"{layers[0]} did not run in a step with a CUDA graph, so its metrics and TFLOPS are absent")
            for layer in layers:
                collector.fail((AttentionEvent,), layer, Unreadable("it may have been replayed from a CUDA graph"))
