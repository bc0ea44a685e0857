"""A fork server, or a worker that is not forked from one, starts here.

It is run by path, so that it is tied to the caller before the slow import of torch.
"""

import ctypes
import faulthandler
import gc
import json
import os
import signal
import sys
import threading
import time

_PR_SET_PDEATHSIG = 1


def main() -> None:
    role, arguments, parent, path = json.loads(sys.argv.pop())
    end_with(parent)
    gc.disable()  # Imports make next to no garbage, and a tenth of their time would go to looking for it.
    faulthandler.enable()
    # Ctrl-C is the caller's to handle. And as a background group, a worker could be stopped for printing.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    sys.path[:] = path

    from abreast._workers.fork_server import ForkServer, work

    if role == "fork server":
        ForkServer(arguments[0], end_with).run()
    else:
        work(*arguments)


def end_with(parent: int) -> None:
    """End this process when its parent ends. A socket would not tell of that: forked children hold it open."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(0)

    # The kernel's signal comes even while a worker is stuck holding the GIL, when a thread would not get to run.
    is_tied = sys.platform == "linux" and not ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if not is_tied or os.getppid() != parent:
        threading.Thread(target=watch, daemon=True).start()


if __name__ == "__main__":
    main()
