"""This program prints the cores and GPUs that abreast finds, and the versions of torch and NCCL."""

import json

import torch

from abreast._system.limits import usable_cores
from abreast._torch.devices import GPU, gpus


def main() -> None:
    found = [gpus.get_device_properties(index) for index in range(gpus.device_count())]
    has_nccl = torch.version.cuda and torch.distributed.is_nccl_available()
    machine = {
        "cores": usable_cores(),
        "torch": torch.__version__,
        "nccl": ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else "not found",
        "gpu_type": GPU,
        "gpu_names": [gpu.name for gpu in found],
        "gpu_bytes": min((gpu.total_memory for gpu in found), default=0),
    }
    print(json.dumps(machine))


if __name__ == "__main__":
    main()
