"""A whole training step replayed as one CUDA graph: a small model is bound by kernel launches."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

_WARM_UP_STEPS = 3


class GraphedStep:
    """Runs `step` (forward, backward and update) on each batch, from a graph wherever it can, and gives its loss.

    The first steps run eagerly, to create the optimizer's state and to find out whether `step` waits for the
    host, which no graph can. Batches of another shape than the first always run eagerly.
    """

    def __init__(self, step: Callable[[Tensor], Tensor], optimizer: torch.optim.Optimizer) -> None:
        self.step, self.optimizer = step, optimizer
        self.failure: str | None = None
        self.replays = 0
        self._stream = torch.cuda.Stream()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._batch: Tensor | None = None
        self._loss = torch.zeros(())  # the graph writes to it
        self._warm_steps = 0
        self._captured_lr = 0.0

    def __call__(self, batch: Tensor) -> Tensor:
        if self._batch is None:
            self._batch = torch.empty_like(batch)
        if self.failure or batch.shape != self._batch.shape:
            return self.step(batch)
        self._batch.copy_(batch)
        try:
            if self._warm_steps < _WARM_UP_STEPS:
                return self._warm_up(self._batch)
            if self._graph is None or self._captured_lr != self.optimizer.param_groups[0]["lr"]:
                self._graph = self._capture(self._batch)
        except RuntimeError as error:
            self.failure = str(error).splitlines()[0]
            return self.step(batch)  # an error that has nothing to do with capture is raised again here
        self._graph.replay()
        self.replays += 1
        return self._loss.clone()

    def _warm_up(self, batch: Tensor) -> Tensor:
        self._warm_steps += 1
        sync_mode = torch.cuda.get_sync_debug_mode()
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            # Better found here than in a capture, whose failure can leave the generator unusable.
            if self._warm_steps == _WARM_UP_STEPS:
                with warnings.catch_warnings(action="ignore"):
                    torch.cuda.set_sync_debug_mode("error")
            with torch.cuda.stream(self._stream):
                return self.step(batch)
        finally:
            with warnings.catch_warnings(action="ignore"):
                torch.cuda.set_sync_debug_mode(sync_mode)
            torch.cuda.current_stream().wait_stream(self._stream)

    def _capture(self, batch: Tensor) -> torch.cuda.CUDAGraph:
        graph, groups = torch.cuda.CUDAGraph(), self.optimizer.param_groups
        self._captured_lr = groups[0]["lr"]
        self.optimizer.zero_grad()
        for group in groups:
            group["capturable"] = True  # for now only, so that a checkpoint resumes on any device
        try:
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                self._loss = self.step(batch)
        finally:
            for group in groups:
                group["capturable"] = False
        return graph
