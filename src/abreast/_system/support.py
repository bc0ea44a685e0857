"""Checks that the operating system and the interpreter can start workers and share memory with them."""

import select
import socket
import sys


def require_support(function: str) -> None:
    """Raise `NotImplementedError`, naming the public `function`, if workers cannot run here."""
    if sys.platform == "win32" or not all([hasattr(socket, "send_fds"), hasattr(select, "poll")]):
        obstacle = f"{sys.platform} cannot pass memory between processes as Linux and macOS do. On Windows, use WSL"
    elif getattr(sys, "frozen", False) or not sys.executable:
        obstacle = "this program has no Python executable to start processes with. Run it with an ordinary interpreter"
    else:
        return
    raise NotImplementedError(f"{function}() does not work here: {obstacle}. abreast.DataParallel works everywhere.")
