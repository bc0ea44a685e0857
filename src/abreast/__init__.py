"""Data parallelism for PyTorch in one line, with the plain model's results.

The names listed here are the whole public interface.
"""

from . import comm
from ._caller.api import parallelize, release, status
from ._caller.engine import Status
from ._dropin.applying import parallel_apply
from ._dropin.gathering import gather
from ._dropin.replicating import replicate
from ._dropin.scattering import scatter, scatter_kwargs
from ._dropin.wrapper import DataParallel, data_parallel
from ._errors import NotSplitWarning, WorkerError
from ._replica.helpers import all_gather, all_sum
from ._replica.rowwise import rowwise
from ._reports.check import Check, check
from ._reports.profile import Profile, profile
from ._sharing.parcel import Parcel, share
from ._workers.cluster import RayCluster

__version__ = "0.1.0"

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
