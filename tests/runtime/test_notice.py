import time

from torchgd.runtime.jit import compiler
from torchgd.runtime.jit.notice import MESSAGE, Notice


def test_quick_compiling_is_silent(caplog):
    with Notice(60).compiling():
        pass
    assert not caplog.messages


def test_slow_compiling_is_announced_once_and_while_it_lasts(caplog, capsys):
    notice = Notice(0.01)
    with notice.compiling(), notice.compiling():
        deadline = time.monotonic() + 60
        while not caplog.messages and time.monotonic() < deadline:
            time.sleep(0.01)
    with notice.compiling():
        time.sleep(0.03)
    assert caplog.messages == [MESSAGE] and not capsys.readouterr().out


def test_the_compiler_reports_to_the_notice(monkeypatch, caplog):
    monkeypatch.setattr(compiler, "_notice", Notice(0))
    assert compiler.njit(lambda x: x + 1)(1) == 2
    assert caplog.messages == [MESSAGE]
