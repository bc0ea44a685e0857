"""The debug log tells the story of each call."""

import logging

import torch

from tests.support import Function, Twins, lopsided, mlp


def test_the_log_says_how_each_call_ran(caplog):
    def forward(self, x):
        self.last = self.net(x)
        return self.last

    twins = Twins(Function(forward, net=mlp()))
    with caplog.at_level(logging.DEBUG, "abreast"):
        twins.step(lopsided(6, 4))
        twins.model(torch.ones(1, 4))
    assert [message for message in caplog.messages if "workers" not in message] == [
        "Function: split into shares (3, 3), with 1.00 of the work divided",
        "Function: runs whole: there is only one replica or one row",
    ]
