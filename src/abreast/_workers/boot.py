"""A local worker starts here. It is run by path, so that it is tied to the caller before the slow import of torch."""

import ctypes
import faulthandler
import json
import os
import signal
import sys
import threading
import time

_PR_SET_PDEATHSIG = 1


def main() -> None:
    caller, arguments, path = json.loads(sys.argv.pop())
    _end_with(caller)
    faulthandler.enable()
    # Ctrl-C is the caller's to handle. And as a background group, a worker could be stopped for printing.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    sys.path[:] = path

    from abreast._workers.server import serve_locally

    serve_locally(*arguments)


def _end_with(caller: int) -> None:
    """The socket alone would not tell of the caller's end: its forked children hold that open."""

    def watch() -> None:
        while os.getppid() == caller:
            time.sleep(0.5)
        os._exit(0)

    # The kernel's signal comes even while a worker is stuck holding the GIL, when a thread would not get to run.
    is_tied = sys.platform == "linux" and not ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if not is_tied or os.getppid() != caller:
        threading.Thread(target=watch, daemon=True).start()


if __name__ == "__main__":
    main()
