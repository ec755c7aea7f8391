import inspect
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

collect_ignore = ["compile_exchanges.py"]  # a script, which imports its neighbours


@pytest.fixture(autouse=True)
def _quicker_interpreter(request, monkeypatch):
    """Triton's interpreter spends half its time patching its language again at each call inside a kernel."""
    if "interpreted triton" not in request.node.name:
        return
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)


@pytest.fixture
def programs_at_once(back_end, monkeypatch):
    """Triton's interpreter runs a launch's programs in turn. Give each a thread, so they can wait for each other."""
    if back_end.name != "interpreted triton":
        return
    import triton.language
    from triton.runtime import interpreter

    from torchgd.backends.cuda import epoch, exchange

    builder, own, turn = interpreter.interpreter_builder, threading.local(), threading.Lock()
    launch = interpreter.GridExecutor.__call__

    def await_words(mailboxes, tag):
        """The interpreter cannot run PTX. `exchange_check` tests that the real wait ends when this one does."""
        while ((words := triton.language.load(mailboxes)).handle.data >> 32 != tag.handle.data).any():
            turn.release()
            time.sleep(1e-4)
            turn.acquire()
            builder.set_grid_idx(own.number, 0, 0)
        return words

    def launch_in_threads(executor, *arguments, **options):
        kernel, (programs, *_) = executor.fn, executor.grid

        def run(number, given):
            with turn:
                own.number = number
                builder.set_grid_idx(number, 0, 0)
                kernel(**given)

        def start_all(**given):
            if builder.grid_idx[0] == 0:
                with ThreadPoolExecutor(programs) as pool:
                    list(pool.map(run, range(programs), [given] * programs))

        start_all.__signature__, executor.fn = inspect.signature(kernel), start_all
        try:
            return launch(executor, *arguments, **options)
        finally:
            executor.fn = kernel

    monkeypatch.setitem(globals(), "tl", triton.language)  # the interpreter looks for it beside the kernel
    monkeypatch.setattr(epoch, "processors", lambda device: 12)
    monkeypatch.setattr(exchange, "_await_words", await_words)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_in_threads)
