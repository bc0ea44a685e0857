"""Steps out from under `torch.compile`, diverts its graphs, and pickles its options for workers.

Nothing here imports the compiler before the user has.
"""

import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from types import FunctionType
from typing import Any, TypeAlias, TypeVar, cast

import cloudpickle
import torch

from .._system.lifetimes import WeakMap
from .lookup import look_up

Compiler: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]
"""A compiler is what `torch.compile` makes of its options. Given a function, it returns the compiled one."""

Function = TypeVar("Function", bound=Callable[..., Any])

_frames: Any = look_up("torch:_C._dynamo.eval_frame")
_WRAPPER = "compile_wrapper"
_pickled = WeakMap[Any, bytes]()
_loaded: dict[tuple[bytes, bool, bool | None], Compiler] = {}
_failures: list[str] = []
_stance_lock = threading.RLock()


def is_compiler_imported() -> bool:
    return "torch._dynamo" in sys.modules


def is_compiler(obj: object) -> bool:
    return type(obj).__name__ == "OptimizeContext" and type(obj).__module__ == "torch._dynamo.eval_frame"


def compiler_of(function: object) -> Compiler | None:
    """Return the compiler of a function or method that `torch.compile` has returned, or `None` for any other."""
    function = getattr(function, "__func__", function)
    if not isinstance(function, FunctionType) or function.__code__.co_name != _WRAPPER:
        return None
    compiler = inspect.getclosurevars(function).nonlocals.get("self")
    return compiler if is_compiler(compiler) else None


def uncompiled(function: Any) -> Callable[..., Any]:
    """Return what a compiled function or method was made from."""
    plain: Callable[..., Any] = function._torchdynamo_orig_callable
    return plain.__get__(function.__self__) if inspect.ismethod(function) else plain


def reduce_compiler(compiler: Any) -> tuple[Any, ...]:
    """Pickle only the options. torch's own way loses some, and the backend's state is no part of the model."""
    if compiler not in _pickled:
        _pickled[compiler] = cloudpickle.dumps(torch._dynamo.eval_frame.innermost_backend(compiler.callback))
    return _load_compiler, (_pickled[compiler], compiler.fullgraph, compiler._dynamic)


def _load_compiler(backend: bytes, fullgraph: bool, dynamic: bool | None) -> Compiler:
    if (key := (backend, fullgraph, dynamic)) not in _loaded:  # Another backend object would compile all anew.
        _loaded[key] = torch._dynamo.optimize(cloudpickle.loads(backend), nopython=fullgraph, dynamic=dynamic)
    return _loaded[key]


def never_compile(function: Function, nor_its_callees: bool = False) -> Function:
    """Have the compiler leave a function alone when it is called from code that is not being traced."""
    try:
        skip, default = _frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT
        strategy = _frames._FrameExecStrategy(skip, skip if nor_its_callees else default)
        _frames.set_code_exec_strategy(function.__code__, strategy)
    except (AttributeError, RuntimeError) as error:  # This runs at import, and only matters under the compiler.
        _failures[:] = [str(error)]
    return function


@never_compile
def outside_of_compiler(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` with the compiler off, and with the compiler that was on, if any, as a last argument."""
    if "torch._dynamo" not in sys.modules:
        return function(*args, None)
    callback = _frames.set_eval_frame(None)
    try:
        if callback and _failures:
            raise RuntimeError(
                f"With torch {torch.__version__}, abreast cannot run under torch.compile: {_failures[0]}"
            )
        return function(*args, _innermost_compiler() if callback else None)
    finally:
        _frames.set_eval_frame(callback)


def _innermost_compiler() -> Compiler | None:
    # With `fullgraph=True`, torch raises unless it has counted a compiled frame, but those are the replicas'.
    if (count := getattr(_frames, "set_fullgraph_compiled_frame_count", None)) and count(-1) >= 0:
        count(1)
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == _WRAPPER and is_compiler(frame.f_locals.get("self")):
            compiler: Compiler = frame.f_locals["self"]
            return compiler
    return None


@never_compile
def is_exporting() -> bool:
    """Tell whether `torch.export` is running. In torch 2.11, the public function says so under any compiler."""
    return torch.compiler._is_exporting_flag


def called_while_tracing(function: Function) -> Function:
    """Have the compiler call a function when it meets it, and put the result in its graph as a constant."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def _translator() -> Any:
    return torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()


@called_while_tracing
def may_break_graph() -> bool:
    """Tell whether the code that is being traced may leave the graph, which `fullgraph=True` forbids."""
    translator = _translator()
    return not (translator.one_graph or translator.error_on_graph_break)


@called_while_tracing
def is_tracing_split_call() -> bool:
    """Tell whether the code that is being traced runs under a controller. The compiler guards on the modes' classes."""
    modes = _translator().output.torch_function_mode_stack
    return any(hasattr(it, "serve_escaped") for it in modes)


def is_tracing_outermost_graph() -> bool:
    """Tell whether nodes now go to the frame's own graph, and not to one that a checkpoint or the like is to call."""
    return bool(_translator().output.is_root_tracer())


def break_graph() -> None:
    torch._dynamo.graph_break()


class _ReplacedBackend(partial[Any]):
    """A backend that is given the user's as its first argument."""

    __name__ = "abreast"

    def __call__(self, graph: Any, _: object) -> Any:
        return super().__call__(graph)


def replace_backend(replacement: Callable[[Any, Any], Any]) -> None:
    """Have the graph that is being traced go to `replacement(backend, graph)`, and not to the user's backend."""
    output = _translator().output
    if type(output.compiler_fn) is not _ReplacedBackend:
        output.compiler_fn = _ReplacedBackend(
            replacement, torch._dynamo.eval_frame.innermost_backend(output.compiler_fn)
        )


def compiled_within_a_graph(function: Callable[..., Any], backend: Any) -> Callable[..., Any]:
    """Compile a function that a running graph will call. Under `fullgraph=True`, torch 2.11 would skip it."""
    compiled, frames = torch.compile(function, backend=backend), cast(Any, torch._C._dynamo.eval_frame)

    def call(*args: Any) -> Any:
        before = frames.set_eval_frame_override(frames._EvalFrameOverride.NONE)
        try:
            return compiled(*args)
        finally:
            frames.set_eval_frame_override(before)

    return call if hasattr(frames, "set_eval_frame_override") else compiled


@contextmanager
def around_each_compilation(context: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    """Have the compiler work within a new `context()` whenever it does so in this thread."""
    if not is_compiler_imported():
        yield
        return
    handler, thread, stack = torch._dynamo.callback.callback_handler, threading.get_ident(), ExitStack()

    def start(_: object) -> None:
        if threading.get_ident() == thread:
            stack.enter_context(context())

    def end(_: object) -> None:
        if threading.get_ident() == thread:
            stack.close()

    try:
        handler.start_callbacks.append(start)
        handler.end_callbacks.append(end)
        yield
    finally:
        with suppress(ValueError):  # `torch.compiler.reset` has removed them.
            handler.start_callbacks.remove(start)
            handler.end_callbacks.remove(end)


class _StanceByThread:
    """The compiler's stance belongs to the process. This one is the user's in all threads but some."""

    def __init__(self, users: Any) -> None:
        self.users, self.of_threads = users, dict[int, Any]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.of_threads.get(threading.get_ident(), self.users), name)


@contextmanager
def stance(name: str) -> Iterator[None]:
    """Have compiled functions run in this thread as `torch.compiler.set_stance(name)` has them."""
    if not is_compiler_imported():
        yield
        return
    frames: Any = torch._dynamo.eval_frame
    with _stance_lock:
        ours = frames._stance if type(frames._stance) is _StanceByThread else _StanceByThread(frames._stance)
        before = ours.of_threads.pop(thread := threading.get_ident(), None)
        frames._stance, ours.of_threads[thread] = ours, frames.DynamoStance(name)
    try:
        yield
    finally:
        with _stance_lock:
            del ours.of_threads[thread]
            if before is not None:
                ours.of_threads[thread] = before
            elif not ours.of_threads and frames._stance is ours:
                frames._stance = ours.users
