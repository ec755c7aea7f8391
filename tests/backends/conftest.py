import pytest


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
