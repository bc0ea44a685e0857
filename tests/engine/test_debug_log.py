"""The debug log tells the story of each call."""

import logging

import torch

from tests.support import Function, Twins, lopsided, mlp


def test_the_log_has_each_attempt_each_new_snapshot_and_each_pass(caplog):
    def forward(self, x):
        self.last = self.net(x)
        return self.last

    twins = Twins(Function(forward, net=mlp()))
    with caplog.at_level(logging.DEBUG, "abreast"):
        twins.step(lopsided(6, 4))
        twins.model(torch.ones(1, 4))
    assert [message for message in caplog.messages if "workers" not in message] == [
        "built the replicas of Function, with 4 tensors",
        "Function: an attempt was abandoned: forward() writes to self.last",
        "Function: split into shares (3, 3), with 1.00 of the work divided",
        "backward pass from 1 outputs, for all inputs",
        "Function: runs whole: there is only one replica or one row",
    ]
