"""How the checkpoints in a run's folder name and divide things, which a run that resumes must keep to."""

import json
import os
import re
from pathlib import Path

COMPILED = "_orig_mod."


def plain_name(name: str) -> str:
    """Without what `torch.compile` adds."""
    return name.replace(COMPILED, "")


class StoredRun:
    """From the newest manifest that can be read. The run itself reports those that cannot."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.settings: dict[str, str] = {}
        self.step = 0
        self.identity = b""
        """It differs between any two checkpoints that do."""
        for manifest in (
            sorted(Path(folder).glob("step-*[0-9]/manifest.json"), reverse=True) if folder else ()
        ):
            try:
                contents = manifest.read_bytes()
                self.settings = {name: str(text) for name, text in json.loads(contents)["settings"].items()}
                self.identity = contents.partition(b"\n")[0]
                self.step = int(manifest.parent.name.removeprefix("step-"))
                break
            except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
                continue
        parameters = {
            found[1]: text
            for name, text in self.settings.items()
            if (found := re.fullmatch("parameter '(.*)'", name, re.DOTALL))
        }
        self.exists = bool(self.settings)
        self.has_own_optimizer = any("own optimizer" in text for text in parameters.values())
        self.names = {plain_name(name): name for name in parameters}
        """By plain name. Release 0.1 kept the compiler's."""
        self.rates = {
            found[2]: float(found[1])
            for text in parameters.values()
            if (found := re.search(r", rate ([-+.e\d]+),.* group '(.*)'$", text))
        }
        """By group: those that the shards started with."""
