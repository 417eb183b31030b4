"""CUDA's current card and current stream belong to a thread, and Troupe works on threads of its own."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import Tensor

Given = TypeVar("Given")


def cards_of(tensors: Iterable[Tensor]) -> list[torch.device]:
    return list({tensor.device for tensor in tensors if tensor.is_cuda})


def callers_card(cards: list[torch.device]) -> contextlib.AbstractContextManager[object]:
    """For another thread to enter. It makes the first of `cards` current, or else this thread's."""
    if not cards and not torch.cuda.is_initialized():
        return contextlib.nullcontext()
    return torch.cuda.device(cards[0] if cards else torch.cuda.current_device())


@functools.cache
def _own_stream(card: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(card, priority=-1)


def ordered(write: Callable[[Given], object], cards: list[torch.device]) -> Callable[[Given], None]:
    """`write` for any thread to call. Its kernels run after all that this thread has queued so far.

    They have ended when the call returns, so their sources may be freed, and any stream may use their
    results. They have a stream of their own, so that they do not wait for what the caller queues next.
    """
    queued = {card: (_own_stream(card), torch.cuda.current_stream(card).record_event()) for card in cards}

    def write_in_order(given: Given) -> None:
        with contextlib.ExitStack() as streams:
            for card, (stream, point) in queued.items():
                # Else leaving the stream would select this thread's card, 0, and make a context there.
                streams.enter_context(torch.cuda.device(card))
                streams.enter_context(torch.cuda.stream(stream))
                streams.callback(stream.synchronize)
                stream.wait_event(point)
            write(given)

    return write_in_order


def finish_kernels(device: torch.device) -> None:
    """Waits for every stream, since a model may use any."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
