"""Collectives, a parameter service, and a training loop that outlasts its processes.

    with troupe.join() as node:
        world = troupe.Group(node)
        world.allreduce(x, op="sum")

`troupe.torch` has the parts for PyTorch.
"""

from . import _native
from ._devices import Device, DeviceInfo, Operator, devices
from ._error import Error
from ._group import Group, Parts, Work
from ._node import Node, join
from ._options import Checkpoints, Optimizer, Table
from ._parameters import Outcome, ParameterClient, Pulled, Rows, StartingPoint, serve_parameters
from ._slices import Slice, SlicePlan, Step, Sums
from ._training import Progress, SavedCheckpoint, Training, host_shard

__version__: str = _native.version

__all__ = [
    "Checkpoints",
    "Device",
    "DeviceInfo",
    "Error",
    "Group",
    "Node",
    "Operator",
    "Optimizer",
    "Outcome",
    "ParameterClient",
    "Parts",
    "Progress",
    "Pulled",
    "Rows",
    "SavedCheckpoint",
    "Slice",
    "SlicePlan",
    "StartingPoint",
    "Step",
    "Sums",
    "Table",
    "Training",
    "Work",
    "devices",
    "host_shard",
    "join",
    "serve_parameters",
]
