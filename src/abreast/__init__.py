"""abreast makes a PyTorch model data-parallel in one line, with the plain model's results.

The names listed here are the whole public interface.
"""

from . import comm
from ._api import parallelize, release, status
from ._controller.rowwise import rowwise
from ._data_parallel.applying import parallel_apply
from ._data_parallel.gathering import gather
from ._data_parallel.replicating import replicate
from ._data_parallel.scattering import scatter, scatter_kwargs
from ._data_parallel.wrapper import DataParallel, data_parallel
from ._errors import NotSplitWarning, WorkerError
from ._program.user_collectives import all_gather, all_sum
from ._reports.check import Check, check
from ._reports.profile import Profile, profile
from ._sharing.parcel import Parcel, share
from ._status import Status
from ._workers.ray_launcher import RayCluster

__version__ = "0.3.0"

__all__ = [
    "Check",
    "DataParallel",
    "NotSplitWarning",
    "Parcel",
    "Profile",
    "RayCluster",
    "Status",
    "WorkerError",
    "all_gather",
    "all_sum",
    "check",
    "comm",
    "data_parallel",
    "gather",
    "parallel_apply",
    "parallelize",
    "profile",
    "release",
    "replicate",
    "rowwise",
    "scatter",
    "scatter_kwargs",
    "share",
    "status",
]
