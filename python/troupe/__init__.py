"""Actors, collectives, a parameter service, and a training loop that outlasts its processes.

    with troupe.join() as node:
        world = troupe.Group(node)
        world.allreduce(x, op="sum")

`troupe.torch` has the parts for PyTorch, and `troupe.testing` runs a job in one process.
"""

from . import _native
from ._actor import Actor, Place
from ._devices import Device, DeviceInfo, Operator, devices
from ._error import Error
from ._future import Future, RemoteTraceback
from ._group import Group, Parts, Work
from ._handles import ActorGroup, Handle
from ._latest import Publisher, Subscriber
from ._messages import Message, takes
from ._node import Node, join
from ._options import Checkpoints, Optimizer, Table
from ._parameters import Outcome, ParameterClient, Pulled, Rows, StartingPoint, serve_parameters
from ._slices import Slice, SlicePlan, Step, Sums
from ._start import start
from ._training import Deferred, Progress, Pull, SavedCheckpoint, Training, host_shard

__version__: str = _native.version

__all__ = [
    "Actor",
    "ActorGroup",
    "Checkpoints",
    "Deferred",
    "Device",
    "DeviceInfo",
    "Error",
    "Future",
    "Group",
    "Handle",
    "Message",
    "Node",
    "Operator",
    "Optimizer",
    "Outcome",
    "ParameterClient",
    "Parts",
    "Place",
    "Progress",
    "Publisher",
    "Pull",
    "Pulled",
    "RemoteTraceback",
    "Rows",
    "SavedCheckpoint",
    "Slice",
    "SlicePlan",
    "StartingPoint",
    "Step",
    "Subscriber",
    "Sums",
    "Table",
    "Training",
    "Work",
    "devices",
    "host_shard",
    "join",
    "serve_parameters",
    "start",
    "takes",
]
