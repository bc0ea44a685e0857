"""Runs the GPU tests and a short benchmark within a time budget, and writes one table of the results.

Its own process never imports torch. Whatever could hang runs in another process, which is killed at a deadline.
"""

from pathlib import Path

ROOT = Path(__file__).parents[2]
