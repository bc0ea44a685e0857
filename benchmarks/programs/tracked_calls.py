"""Times common torch functions on tiny tensors inside `forward`, where that is nearly all overhead."""

import json
import sys
import time
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import abreast

CALLS = 200
FUNCTIONS = {
    "x + x": lambda self, x: x + x,
    "x * 2": lambda self, x: x * 2,
    "F.gelu": lambda self, x: F.gelu(x),
    "F.relu": lambda self, x: F.relu(x),
    "F.linear": lambda self, x: F.linear(x, self.weight, self.bias),
    "F.layer_norm": lambda self, x: F.layer_norm(x, (4,), self.bias, self.bias),
    "x @ x": lambda self, x: x @ x,
    "x.softmax": lambda self, x: x.softmax(-1),
    "x.view": lambda self, x: x.view(-1, 16),
    "x.transpose": lambda self, x: x.transpose(1, 2),
    "x[:, 0]": lambda self, x: x[:, 0],
    "torch.cat": lambda self, x: torch.cat([x, x], -1),
    "x.shape": lambda self, x: x.shape,
}


class Stopwatch(nn.Linear):
    """Each replica times both kinds of call, so that they have the same shapes and equally busy cores."""

    def forward(self, x: Tensor) -> dict[str, dict[str, float]]:
        x = super().forward(x)
        return {"plain": abreast.rowwise(self.times, out_dims=None)(x), "abreast": self.times(x)}

    def times(self, x: Tensor) -> dict[str, float]:
        seconds = {}
        for name, function in FUNCTIONS.items():
            start = time.perf_counter()
            for _ in range(CALLS):
                function(self, x)
            seconds[name] = (time.perf_counter() - start) / CALLS
        return seconds


def main() -> None:
    warnings.simplefilter("error", abreast.NotSplitWarning)
    model, x = abreast.parallelize(Stopwatch(4, 4), 2), torch.randn(8, 4, 4)
    turns = [model(x) for _ in range(int(sys.argv[1]) + 1)][1:]
    print(json.dumps({it: {name: [turn[name][it] for turn in turns] for name in turns[0]} for it in FUNCTIONS}))


if __name__ == "__main__":
    main()
