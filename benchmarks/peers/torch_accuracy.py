"""Opens what `troupe train --save` wrote with Python's safetensors, and prints its accuracy under PyTorch."""

import sys

from safetensors.torch import load_file
from torch_training import accuracy, network

if __name__ == "__main__":
    saved = load_file(sys.argv[1])
    model = network()
    parts = ("weight", "bias")
    model.load_state_dict({f"{2 * i}.{part}": saved[f"fc{i + 1}.{part}"] for i in range(3) for part in parts})
    print(accuracy(model))
