"""The replicas of one model between its calls: their team, and the weights that stay with them."""

from contextlib import suppress

import torch
from torch import Tensor, nn

from .._batch.leaves import is_ordinary
from .._errors import WorkerError, explaining_limits
from .._model.layers import Layers
from .._sharding.tracker import plans
from .._system.allocator import stop_keeping_freed_memory
from .._system.caches import forget_results
from .._system.interrupts import run_uninterrupted
from .._system.lifetimes import WeakIdentitySet, finalize
from .._workers.launcher import Launcher
from . import interceptions, large_outputs, rowwise
from .proxies import HANDLES
from .team import Team, are_all_stopped
from .weights import Weights


class Replicas:
    """The owner of a model's team and weights, which renews each when it must."""

    def __init__(self, launcher: Launcher, timeout: float) -> None:
        self.launcher = launcher
        self._timeout = timeout
        self._team: Team | None = None
        self._outgrown = WeakIdentitySet[Team]()
        self._layers: Layers | None = None
        self._weights: Weights | None = None
        self._adopted = WeakIdentitySet[Tensor]()
        self._has_lazy_layers = False

    @property
    def worker_pids(self) -> tuple[int, ...]:
        return team.pool.pids if (team := self._team) else ()

    def team(self) -> Team:
        """Return a team that is fit for a call. Its workers may still be starting."""
        if self._team is None or not (self._team.is_in_session_here() or self._team.is_usable()):
            if self._team is not None:
                self._team.pool.close()
            self._team = self._weights = None
            if self.launcher.caller_has_rows:
                run_uninterrupted(self._start_team)
            else:  # A cluster may take long to find room.
                self._start_team()
        assert self._team is not None
        return self._team

    def _start_team(self) -> None:
        self._team = Team(self.launcher, self._timeout)
        finalize(self._team, _leave_the_process_if_idle).atexit = False

    def grow(self, launcher: Launcher) -> None:
        """Use a launcher with more replicas from now on. The old workers stop with the last graph that needs them."""
        if self._team is not None:
            self._outgrown.add(self._team)
        old, self.launcher, self._team, self._weights = self.launcher, launcher, None, None
        self.team()  # First, so that a template which suits both keeps running.
        old.release()

    def adopt_parameters(self, model: nn.Module) -> None:
        """Move the parameters to where the transport wants them, whatever memory they are in. That needs no workers."""
        self._adopt(model, [it for it in model.parameters() if self._suits(it)], [], is_first=True)

    def _suits(self, tensor: Tensor) -> bool:
        return is_ordinary(tensor) and tensor.device == self.launcher.model_device and id(tensor) not in HANDLES

    @explaining_limits()
    def _adopt(self, model: nn.Module, parameters: list[Tensor], buffers: list[Tensor], is_first: bool = False) -> None:
        # With torch 2.11, only the tensors that are named move along with their memory.
        storages = {it.untyped_storage() for it in parameters}
        aliases = [it for it in model.buffers() if self._suits(it) and it.untyped_storage() in storages]
        for tensor in (*parameters, *aliases, *buffers):
            self._adopted.add(tensor)
        self.launcher.adopt_parameters(parameters + aliases, buffers, is_first)

    def prepare(self, model: nn.Module) -> tuple[Weights, Layers]:
        """Return the weights and the layers for a call. The team's lock must be held."""
        team, layers, weights = self.team(), self._layers, self._weights
        if layers is None or not layers.is_current() or self._has_lazy_layers:
            layers = self._layers = Layers(model)
            self._has_lazy_layers = any(map(nn.parameter.is_lazy, layers.parameters))
            for module in filter(rowwise.needs_taking_over, layers.modules):
                rowwise.take_over(module)
        elif weights is not None and not weights.copied and weights.are_in_place():
            return weights, layers

        # A buffer joins the weights once a call has had to send it, and it is still there at the next.
        known = {id(it) for it in weights.tensors} if weights else set()
        copied = weights.copied if weights else ()
        buffers = [it for it in layers.buffers() if self._suits(it) and not it.requires_grad]
        buffers = [it for it in buffers if id(it) in known or it.untyped_storage() in copied]
        parameters: list[Tensor] = [it for it in layers.parameters if self._suits(it)]
        wanted = {id(it) for it in (*parameters, *buffers)}
        if (
            weights is not None
            and weights.are_in_place()
            and (wanted == known or (layers.has_substitutes and wanted <= known))
        ):
            weights.copied.clear()
            return weights, layers
        # Memory that cannot be resized may be a NumPy array's, which the user goes on writing to. So it stays.
        with torch.inference_mode(False):
            self._adopt(model, [it for it in parameters if it.untyped_storage().resizable()], buffers)
        self._weights = Weights(team, [*parameters, *buffers])
        return self._weights, layers

    def gather_large_outputs(self) -> None:
        for team in filter(None, [self._team, *self._outgrown]):
            with suppress(WorkerError):  # Those outputs then say so when they are used.
                large_outputs.gather_all(team)

    def release(self, model: nn.Module) -> None:
        """Stop the workers, and give the model's tensors ordinary memory again. It may be called again at any point."""
        for team in filter(None, [self._team, *self._outgrown]):
            team.pool.close()
            team.routes.clear()
        plans.clear()
        forget_results()
        _leave_the_process_if_idle()
        self.launcher.release()
        for module in self._layers.modules if self._layers else ():
            if not rowwise.is_marked(module):
                rowwise.hand_back(module)
        self._team = self._weights = self._layers = None
        tensors = [*model.parameters(), *model.buffers(), *self._adopted]
        self.launcher.release_parameters(filter(is_ordinary, tensors))

    def forget_model(self) -> None:
        self._layers = self._weights = None


def _leave_the_process_if_idle() -> None:
    """Undo what has been changed for the whole process, unless some model still has workers."""
    interceptions.uninstall_if(are_all_stopped)
    if are_all_stopped():
        stop_keeping_freed_memory()
