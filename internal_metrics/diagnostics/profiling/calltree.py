"""A call tree of phases, modules and scopes, with the work and time spent in each frame."""

import bisect
import threading
from collections.abc import Callable
from typing import Any

from torch import is_grad_enabled

from ...compat import autograd

Label = tuple[str, str]
"""("phase" | "module" | "scope", name)"""


class Frame:
    """One node of the call tree. Its counts and time exclude those of its children."""

    __slots__ = ("calls", "children", "counts", "label", "parent", "phase", "seconds")

    def __init__(self, label: Label, parent: "Frame | None") -> None:
        self.label, self.parent = label, parent
        self.phase: str = label[1] if label[0] == "phase" or parent is None else parent.phase
        self.children: dict[Label, Frame] = {}
        self.counts = [0, 0, 0]  # FLOPs, pointwise elements, reduced elements
        self.calls = 0
        self.seconds = 0.0

    def child(self, label: Label) -> "Frame":
        """The child with that label, created on first use."""
        frame = self.children.get(label)
        if frame is None:
            frame = self.children[label] = Frame(label, self)
        return frame

    def path(self) -> list[Label]:
        """The labels from the root down to here."""
        return [*self.parent.path(), self.label] if self.parent else []


class CallTree:
    """Tracks the current frame as the code runs.

    No module's forward is running during a backward pass. But autograd gives each node a sequence number when it
    creates it, so a node's work is attributed to the frame that was current at that number, without any graph hooks.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.root = self.frame = Frame(("phase", "other"), None)
        self.thread = threading.get_ident()
        self.in_backward = False
        self._last_switch = clock()
        self._stack: list[tuple[Label, Frame]] = []
        self._frames_by_node: dict[int, tuple[list[int], list[Frame]]] = {}  # by thread, like sequence numbers
        self._backward_frames: dict[Frame, Frame] = {}
        self._before_backward = self.root
        self._outer_backward_id = -1
        self._depth_at_backward = 0

    def is_watching(self) -> bool:
        """Whether the calling thread is the profiled one, or runs a backward pass for it."""
        return threading.get_ident() == self.thread or (self.in_backward and autograd.backward_id() != -1)

    def enter(self, label: Label) -> None:
        """Open a child of the current frame."""
        node = autograd.running_node()
        if node is not None or self.in_backward:
            self.follow_backward(node)
        recomputing = self.in_backward and len(self._stack) == self._depth_at_backward
        frame = (self._before_backward.child(("phase", "recompute")) if recomputing else self.frame).child(label)
        self._stack.append((label, self.frame))
        frame.calls += 1
        self._switch_to(frame)
        self._record_node_number()

    def leave(self, label: Label) -> None:
        """Close the innermost frame with that label, and any that were left open inside it."""
        for depth in range(len(self._stack) - 1, -1, -1):
            if self._stack[depth][0] == label:
                self._switch_to(self._stack[depth][1])
                del self._stack[depth:]
                self._record_node_number()
                return

    def run(self, label: Label, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call `function` in a frame. Without gradients there are no autograd nodes to track, so take a fast path."""
        if is_grad_enabled() or autograd.backward_id() != -1:
            self.enter(label)
            try:
                return function(*args, **kwargs)
            finally:
                self.leave(label)
        outer, now = self.frame, self.clock()
        outer.seconds += now - self._last_switch
        self.frame = frame = outer.children.get(label) or outer.child(label)
        self._last_switch = now
        frame.calls += 1
        try:
            return function(*args, **kwargs)
        finally:
            now = self.clock()
            self.frame.seconds += now - self._last_switch
            self.frame, self._last_switch = outer, now

    def follow_backward(self, node: Any) -> None:
        """Switch to the backward frame of the running autograd node; `node` is None once the backward pass is over."""
        if node is None:
            self._end_backward()
            return
        if not self.in_backward:
            self.in_backward, self._before_backward = True, self.frame
            self._outer_backward_id, self._depth_at_backward = autograd.backward_id(), len(self._stack)
            self._backward_frames.clear()
            self.frame.child(("phase", "backward")).calls += 1
            autograd.after_backward(self._end_backward)
        if len(self._stack) > self._depth_at_backward:  # checkpointing is running a forward again
            return
        nested = autograd.backward_id() != self._outer_backward_id
        numbers, frames = self._frames_by_node.get(threading.get_ident() if nested else self.thread, ([], []))
        index = bisect.bisect_right(numbers, autograd.node_number(node))
        accumulates = hasattr(node, "variable")  # AccumulateGrad has no sequence number of its own
        frame = self._backward_frame(frames[index - 1] if index and not accumulates else self.root)
        if frame is not self.frame:
            self._switch_to(frame)

    def start(self) -> None:
        """Begin timing."""
        self._last_switch = self.clock()

    def stop(self) -> None:
        """Add the time since the last switch to the current frame."""
        self._switch_to(self.root)

    def _end_backward(self) -> None:
        if self.in_backward:
            self.in_backward = False
            self._switch_to(self._before_backward)

    def _backward_frame(self, origin: Frame) -> Frame:
        """The frame under the "backward" phase with the same modules and scopes as the forward frame `origin`."""
        if origin not in self._backward_frames:
            frame = self._before_backward.child(("phase", "backward"))
            for label in origin.path():
                frame = frame if label[0] == "phase" else frame.child(label)
            self._backward_frames[origin] = frame
        return self._backward_frames[origin]

    def _switch_to(self, frame: Frame) -> None:
        now = self.clock()
        self.frame.seconds += now - self._last_switch
        self.frame, self._last_switch = frame, now

    def _record_node_number(self) -> None:
        """Note that the autograd nodes created from now on belong to the current frame."""
        thread, number = threading.get_ident(), autograd.next_node_number()
        numbers, frames = self._frames_by_node.get(thread) or self._frames_by_node.setdefault(thread, ([], []))
        if numbers and numbers[-1] == number:
            frames[-1] = self.frame
        else:
            numbers.append(number)
            frames.append(self.frame)
