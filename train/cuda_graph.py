"""Capturing a function as a CUDA graph, which launches its thousands of small kernels in one call."""

from collections.abc import Callable

import torch
from torch import Tensor

_WARMUP_CALLS = 2  # cuBLAS creates its handles and workspaces at first use, which cannot be captured


class CapturedFunction:
    """`function` must be pure, keep its shapes, and neither copy from the host nor wait for the device.

    Each call returns the same tensors, overwritten.
    """

    def __init__(self, function: Callable[[Tensor], tuple[Tensor, ...]], example: Tensor):
        self.argument, self.graph = example.clone(memory_format=torch.contiguous_format), torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARMUP_CALLS):
                function(self.argument)
        torch.cuda.current_stream().wait_stream(stream)
        # "thread_local" lets the prefetching thread and NCCL's watchdog use the device meanwhile.
        with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
            self.outputs = function(self.argument)

    def __call__(self, argument: Tensor) -> tuple[Tensor, ...]:
        self.argument.copy_(argument)
        self.graph.replay()
        return self.outputs
