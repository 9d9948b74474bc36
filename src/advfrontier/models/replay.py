"""Replaying a pass as a CUDA graph, which spares the host from launching each kernel.

A recording reads and writes fixed buffers, and runs none of the model's Python. Each is made when it is
first needed, for a batch that is padded to a power of two, and must then agree with the eager pass.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from advfrontier.models.graph.program import is_close

Pass = Callable[[Tensor, Tensor | None, torch.dtype | None], Tensor]
"""From points, their widths of smoothing and a precision for autocast, to logits."""

_LEAST_ROWS = 16
_LOGIT_DRIFT = 1e-5
_GRADIENT_DRIFT = 1e-2


class CudaRecorder:
    """Its graphs share one pool of memory, so replaying one spoils what the others have left there."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def rehearse(self, work: Callable[[], object]) -> None:
        """Run the work, and raise if it cannot be recorded."""
        # A capture that fails can leave torch's allocator unusable, so the usual cause is found beforehand.
        with self._aside():
            work()  # may compile or choose kernels, and wait for that
            before = torch.cuda.get_sync_debug_mode()
            try:
                with warnings.catch_warnings(action="ignore"):  # that this mode is a prototype
                    torch.cuda.set_sync_debug_mode("error")
                work()
            finally:
                torch.cuda.set_sync_debug_mode(before)

    def record(self, work: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """Returns a way to repeat the work's kernels, and the tensor that they then fill."""
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as a loader's, may go on using the device.
        with self._aside(), torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
            output = work()
        return graph.replay, output

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """Also restores the current stream after a failed capture, which `torch.cuda.graph` does not."""
        torch.cuda.synchronize(self._device)
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.synchronize(self._device)


class Replay:
    def __init__(self, eager: Pass, recorder: CudaRecorder, specimens: Tensor, most_rows: int) -> None:
        self._eager, self._recorder, self._specimens, self._most_rows = eager, recorder, specimens, most_rows
        self._recordings: dict[tuple[int, bool, torch.dtype | None], _RecordedPass] = {}
        self.open_pass: object = None
        """The one forward pass whose activations are still in the memory that the recordings share."""

    def __call__(self, points: Tensor, width: Tensor | None, dtype: torch.dtype | None) -> Tensor | None:
        """The logits, or None if this pass must be made eagerly."""
        rows = max(_LEAST_ROWS, 1 << (len(points) - 1).bit_length())
        if not len(points) or rows > self._most_rows:
            return None
        key = rows, width is not None, dtype
        if key not in self._recordings:
            self.open_pass = None
            try:
                with torch.enable_grad():
                    self._recordings[key] = self._checked_recording(*key)
            except Exception:  # if the fault is the model's own, the eager pass will report it
                self.give_up()
                return None
        logits: Tensor = _Replayed.apply(points, width, self._recordings[key], self)
        return logits

    def give_up(self) -> None:
        """Frees the recordings. Every later pass is made eagerly."""
        self._recordings, self._most_rows = {}, 0

    def _checked_recording(self, rows: int, smooths: bool, dtype: torch.dtype | None) -> "_RecordedPass":
        """Recorded on copies of one specimen, and checked on all of them, with other widths."""
        specimens = self._specimens
        turns = torch.arange(rows, device=specimens.device)
        points = specimens[(turns + 1) % len(specimens)].requires_grad_()
        width = (0.1 + 0.1 * (turns[:, None] % 5)) if smooths else None
        buffers = specimens[:1].repeat(rows, 1), None if width is None else torch.ones_like(width)
        recording = _RecordedPass(self._eager, self._recorder, *buffers, dtype)
        logits = self._eager(points, width, dtype)
        derivative = torch.arange(logits.numel(), device=logits.device).view_as(logits).cos()
        (gradient,) = torch.autograd.grad(logits, points, derivative)
        is_same = is_close(recording.forward(points.detach(), width), logits.detach(), _LOGIT_DRIFT)
        if not (is_same and is_close(recording.backward(derivative), gradient, _GRADIENT_DRIFT)):
            raise ValueError("the replay differs from the eager pass")
        return recording


class _RecordedPass:
    """A forward and a backward pass for one number of rows. What it returns is the caller's to keep."""

    def __init__(
        self, run: Pass, recorder: CudaRecorder, points: Tensor, width: Tensor | None, dtype: Any
    ) -> None:
        def both_ways() -> None:
            logits = run(inputs := points.detach().requires_grad_(), width, dtype)
            torch.autograd.grad(logits, inputs, torch.ones_like(logits))

        recorder.rehearse(both_ways)
        leaf = points.detach().requires_grad_()
        self._replay_forward, logits = recorder.record(lambda: run(leaf, width, dtype))
        derivative = torch.zeros_like(logits)
        self._replay_backward, self._gradient = recorder.record(
            lambda: torch.autograd.grad(logits, leaf, derivative)[0]
        )
        self._points, self._width, self._logits, self._derivative = points, width, logits.detach(), derivative

    def forward(self, points: Tensor, width: Tensor | None) -> Tensor:
        for buffer, given in ((self._points, points), (self._width, width)):
            if buffer is not None and given is not None:
                buffer[: len(given)], buffer[len(given) :] = given, given[-1:]
        self._replay_forward()
        return self._logits[: len(points)].clone()

    def backward(self, derivative: Tensor) -> Tensor:
        self._derivative.zero_()[: len(derivative)] = derivative
        self._replay_backward()
        return self._gradient[: len(derivative)].clone()


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, points: Tensor, width: Tensor | None, recording: Any, replay: Replay) -> Any:
        ctx.save_for_backward(points, width)
        ctx.recording, ctx.replay = recording, replay
        ctx.token = replay.open_pass = object()
        return recording.forward(points, width)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, derivative: Tensor) -> tuple[Tensor, None, None, None]:
        if ctx.replay.open_pass is not ctx.token:
            ctx.recording.forward(*ctx.saved_tensors)
        ctx.replay.open_pass = None  # the backward pass reuses the memory of the activations
        return ctx.recording.backward(derivative), None, None, None
