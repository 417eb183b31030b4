"""Starts the program `troupe`, which lies beside this file. It is a package apart so as not to load NumPy."""

import os
import signal
import sys


def main() -> None:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(os.path.join(os.path.dirname(__file__), "troupe"), ["troupe", *sys.argv[1:]])
