"""Stands in for `torch.cuda` with two cards, whose streams run only when something waits for them.

Tensors lie in host memory and claim to be on card 1. Their `copy_` and `fill_` are queued like kernels.
"""

import collections
import contextlib
import threading
from typing import TypeVar

import torch

T = TypeVar("T")

CARD = torch.device("cuda", 1)
_lock = threading.RLock()


def _index(card):
    return _current.card if card is None else getattr(card, "index", card)


class Stream:
    def __init__(self, card=None, priority=0):
        self.card = _index(card)
        self.queued = collections.deque()
        self.done = 0
        _all_streams.append(self)

    def run_to(self, count):
        with _lock, torch._C.DisableTorchFunctionSubclass(), torch.inference_mode():
            while self.done < count:
                self.done += 1
                self.queued.popleft()()

    def synchronize(self):
        self.record_event().synchronize()

    def record_event(self):
        (event := Event()).record(self)
        return event

    def wait_event(self, event):
        self.queued.append(event.synchronize)


class Event:
    def record(self, stream):
        with _lock:
            self.point = stream, stream.done + len(stream.queued)

    def synchronize(self):
        self.point[0].run_to(self.point[1])


class _Current(threading.local):
    def __init__(self):
        self.card = 0
        self.streams = list(_default_streams)


_all_streams = []
_default_streams = [Stream(0), Stream(1)]
_current = _Current()


@contextlib.contextmanager
def device(card):
    before, _current.card = _current.card, _index(card)
    yield
    _current.card = before


@contextlib.contextmanager
def stream(chosen):
    before, _current.streams[chosen.card] = _current.streams[chosen.card], chosen
    with device(chosen.card):
        yield
    _current.streams[chosen.card] = before


class CardTensor(torch.Tensor):
    device = CARD
    is_cuda = True

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        own, name = _current.streams[CARD.index], function.__name__
        if name in ("copy_", "fill_"):
            own.queued.append(lambda: function(*arguments))
            return arguments[0]
        if name in ("cat", "clone", "tolist"):
            own.synchronize()
        made = super().__torch_function__(function, types, arguments, options)
        if name == "__dlpack__":  # Troupe waits for the default stream of what it takes to be a card.
            _default_streams[CARD.index].synchronize()
        return made


class Future(torch.futures.Future[T]):
    def __init__(self, devices):
        super().__init__()


def install():
    stand_ins = {
        "Event": Event,
        "Stream": Stream,
        "current_device": lambda: _current.card,
        "current_stream": lambda card=None: _current.streams[_index(card)],
        "default_stream": lambda: _default_streams[_current.card],
        "device": device,
        "is_initialized": lambda: True,
        "stream": stream,
        "synchronize": lambda card: [one.synchronize() for one in _all_streams if one.card == _index(card)],
        "_sleep": lambda cycles: None,
    }
    vars(torch.cuda).update(stand_ins)
    torch.futures.Future = Future


def zeros(*shape):
    return torch.zeros(shape).as_subclass(CardTensor)
