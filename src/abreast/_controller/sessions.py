"""A session is a time during which the replicas follow one call's instructions, under the calling thread's settings."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch.overrides import TorchFunctionMode

from .._errors import WorkerError, is_out_of_memory, summarize
from .._program.instructions import Configure, Saving, serial_of
from .._sharding.context import Division
from .._torch.autograd import backward_task, saved_tensor_hooks
from .._torch.devices import StreamChain, has_streams
from .._torch.entry_points import FIRST_RUNS_HOOKS
from .._torch.modes import (
    dispatch_modes,
    function_modes,
    is_transformed,
    volatile_settings,
    without_function_modes,
    without_top_function_mode,
)
from .._torch.settings import Settings
from . import large_outputs, outputs, proxies
from .proxies import HANDLES, STAYING, Handle
from .segments import Segment
from .tensors import ShardedTensors
from .weights import Weights

CHECKPOINTING = "torch.utils.checkpoint"


class _Following(threading.local):
    """Each thread has its own controller, or none."""

    controller: Any = None


current = _Following()
"""`current.controller` is the controller that is to see this thread's torch calls, if there is one."""


class Sessions(ShardedTensors, TorchFunctionMode):
    """The sessions of one call of the model: that of its forward pass, and those of its backward passes."""

    def __init__(self, weights: Weights, division: Division) -> None:
        super().__init__(weights, division)
        self.error: BaseException | None = None
        """The error of a worker that was heard of only after the caller had gone on."""
        self.saving: Saving | None = None
        self.is_intercepted = False
        """Whether something of the user's is on that must see whole tensors, such as `vmap`."""
        self.has_dispatch_mode = False
        self.returned: Any = None
        """What the user's code is to get when the session ends. Large outputs in it may stay with the replicas."""
        self._device_type = (device := self.team.transport.device).type
        self._streams = StreamChain(device) if has_streams(device) else None
        self._settings: tuple[Any, ...] = ()
        self._depth = 0
        self._refreshed_for: int | None = None

    def is_in_session_here(self) -> bool:
        return self._depth > 0 and self.team.is_in_session_here()

    @contextmanager
    def session(self, updates_weights: bool = True) -> Iterator[None]:
        """Have the replicas at hand. When the outermost session ends, every proxy that the user holds becomes whole."""
        team, before, current.controller = self.team, current.controller, None
        is_nested = team.is_in_session_here()
        try:
            with team.session(len(self.division.shares), self._note_loss):
                self._depth += 1
                try:
                    task = backward_task()
                    if self._depth == 1:
                        HANDLES.update({id(it.proxy()): it for it in self._living()})  # The large outputs.
                    if self._depth == 1 and updates_weights and (task != self._refreshed_for or task == -1):
                        with without_function_modes():
                            self.weights.refresh(is_for_backward=self._refreshed_for is not None)
                        self._refreshed_for = task
                    self.weights.take_out()
                    yield
                except BaseException as error:
                    if self._depth == 1:
                        self._end(error)
                    raise
                else:
                    if self._depth == 1:
                        self._end(None)
                finally:
                    self._depth -= 1
        finally:
            current.controller = before
            if is_nested:
                team.configured_for = None
                self.weights.take_out()

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Within its session, have this controller see the calls."""
        before = current.controller
        try:
            with nullcontext() if self in function_modes() else self:
                current.controller = self
                yield
        finally:
            current.controller = before

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Let code run as it would without abreast. It must not be given a proxy."""
        before, current.controller = current.controller, None
        try:
            with without_top_function_mode() if function_modes()[-1:] == [self] else nullcontext():
                yield
        finally:
            current.controller = before

    def _end(self, error: BaseException | None) -> None:
        is_interrupted = error is not None and not isinstance(error, Exception)
        try:
            self.team.pool.monitor.hurry(is_interrupted)
            if self.team.pool.close.alive and not (error is not None and is_out_of_memory(error)):
                self._make_outputs_whole()
        except BaseException as later:
            # A worker's error at an earlier line comes before the user's own. A worker's death does not.
            if error is None or not (is_interrupted or isinstance(later, WorkerError)):
                error = later
                raise
        else:
            # The user's code has caught it, at a line that was not to blame, and perhaps gone on with the lost rows.
            if self.error is not None and (error is None or isinstance(error, WorkerError)):
                raise self.error from None
        finally:
            self.team.pool.monitor.hurry(False)
            for handle in self._living():
                if id(handle.proxy()) in STAYING:
                    HANDLES.pop(id(handle.proxy()), None)
                else:
                    self._lose(handle, error)
            self.inputs.forget()
            self._made = [weakref.ref(it) for handle in self._living() for it in handle.relatives()]
            self._sealed, self._settings, self.returned = 0, (), None
            if not self._unsealed():
                self.segment = Segment(has_idle_replicas=self.division.first_rank > 0)
            self.error = error = None  # Or it and this frame would hold each other, and all that the call has made.

    def _make_outputs_whole(self) -> None:
        with without_function_modes():
            known = self.error
            try:
                self._hand_over_outputs()
                self.team.catch_up()
            except Exception:
                if self.error is not known and self.team.pool.close.alive:  # What came before that line is sound.
                    self._hand_over_outputs()
                raise

    def _hand_over_outputs(self) -> None:
        outputs.cut_off_lone_views(living := self._living())
        staying = large_outputs.leave_with_replicas(living, self.returned, self.team.transport.staying_bytes)
        held = [proxy for it in living if it not in staying and (proxy := it.proxy()) is not None]
        self.make_whole(held, are_outputs=True)
        # The gradient of a sealed view has to be gathered, so a mere view waits for the call that uses it.
        if not staying or not all(it.parent is not None for it in self._unsealed()):
            self.seal()

    def _note_loss(self, serial: int, error: BaseException) -> None:
        self.error = error
        self.inputs.forget()
        self.weights.forget_from(serial)
        for handle in filter(None, [reference() for reference in self._made]):
            if max(serial_of(handle.number), handle.root.edited_at) >= serial:
                handle.has_history = False
                self._lose(handle, error)

    def _lose(self, handle: Handle, error: BaseException | None) -> None:
        if (proxy := handle.proxy()) is not None:
            cause = f" ({summarize(error)})" if error is not None else ""
            proxies.lose(proxy, WorkerError(f"This tensor's rows were lost when the call that made it failed{cause}."))

    def configure(self, fully: bool = False) -> None:
        """Have the replicas follow the settings that this thread has now. Rarer ones are only compared `fully`."""
        team = self.team
        if self._streams is not None and self._streams.add_current():
            self.inputs.forget()  # A copy's memory belongs to the stream that made it.
        if (
            (settings := volatile_settings(self._device_type)) == self._settings
            and team.configured_for is self.work
            and not (fully and team.configuration and team.configuration.settings.are_outdated())
        ):
            return
        self._settings, modes = settings, dispatch_modes()
        self.saving = saving_under(hooks := saved_tensor_hooks())
        # Selective checkpointing only saves time, so it need not see the calls that are split.
        self.has_dispatch_mode = bool(modes)
        self.is_intercepted = (
            (hooks is not None and self.saving is None)
            or is_transformed()
            or any(type(it).__module__ != CHECKPOINTING for it in modes)
        )
        launcher = team.launcher
        wanted = Configure(
            self.division, Settings.capture(launcher.model_device.type, launcher.devices[-1].type), self.saving
        )
        if wanted != team.configuration:
            team.run(wanted)
        team.configuration, team.configured_for = wanted, self.work
        team.replica.tracker.work, team.replica.communicator.on_exchange = self.work, self.work.exchange


def saving_under(hooks: Any) -> Saving | None:
    """Return how the replicas are to honour these saved-tensor hooks, or `None` if there are none or the user's own."""
    if hooks is None:
        return None
    name = getattr(hooks[0], "__qualname__", "")
    if getattr(hooks[0], "__module__", None) == CHECKPOINTING:
        return Saving.NOWHERE if name.startswith(FIRST_RUNS_HOOKS) else Saving.IN_A_STASH
    return Saving.ON_THE_HOST if name.startswith("save_on_cpu.") else None
