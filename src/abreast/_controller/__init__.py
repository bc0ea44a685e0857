"""The caller's side of a split call. The user's Python runs here, once, and each torch call becomes an instruction.

Start reading at `controller.py`.
"""
