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
    "x.view": lambda self, x: x.view(8, -1),
    "x.transpose": lambda self, x: x.transpose(1, 2),
    "x[:, 0]": lambda self, x: x[:, 0],
    "torch.cat": lambda self, x: torch.cat([x, x], -1),
    "x.shape": lambda self, x: x.shape,
}


class Stopwatch(nn.Linear):
    def forward(self, x: Tensor) -> dict[str, float]:
        x, seconds = super().forward(x), {}
        for name, function in FUNCTIONS.items():
            start = time.perf_counter()
            for _ in range(CALLS):
                function(self, x)
            seconds[name] = (time.perf_counter() - start) / CALLS
        return seconds


def main() -> None:
    rounds = int(sys.argv[1])
    torch.set_num_threads(1)
    warnings.simplefilter("error", abreast.NotSplitWarning)
    models, x = {"plain": Stopwatch(4, 4), "abreast": abreast.parallelize(Stopwatch(4, 4), 2)}, torch.randn(8, 4, 4)
    turns = [{name: model(x) for name, model in models.items()} for _ in range(rounds + 1)][1:]
    print(json.dumps({it: {name: [turn[name][it] for turn in turns] for name in models} for it in FUNCTIONS}))


if __name__ == "__main__":
    main()
