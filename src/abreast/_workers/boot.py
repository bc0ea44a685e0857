"""A worker's first lines. Run by its path, so that it is tied to the caller before the slow import of torch."""

import ctypes
import json
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def main() -> None:
    caller, descriptors, path = json.loads(sys.argv.pop())
    if sys.platform == "linux":
        # The kernel's doing, so it works even while a worker is stuck holding the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != caller:
        return
    # Ctrl-C is the caller's to handle. And as a background group, a worker could be stopped for printing.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    sys.path[:] = path

    from abreast._workers.server import serve

    serve(caller, *descriptors)


if __name__ == "__main__":
    main()
