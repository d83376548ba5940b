import asyncio
import io
import sys

import pytest

from foerster_async.runtime import bars, jobs


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def stderr(monkeypatch):
    def use(stream):
        monkeypatch.setattr(sys, "stderr", stream)
        return stream

    monkeypatch.setattr(bars, "FIRST_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv(bars.SWITCH, raising=False)
    return use


def work(job):
    job.report("[red]\x1b]0;title\x07", 3, 10, 0.25, always=True)
    return "done"


async def test_a_terminal_gets_a_bar_whose_text_stays_text(stderr):
    terminal = stderr(Terminal())
    assert await jobs.run(work) == "done"
    assert "[red]\\x1b]0;title\\x07: 3 of 10, loss 0.250" in terminal.getvalue()
    assert "\x1b]" not in terminal.getvalue()


async def test_a_log_a_callback_the_switch_and_short_work_get_none(stderr, monkeypatch):
    log = stderr(io.StringIO())
    await jobs.run(work)
    terminal = stderr(Terminal())
    await jobs.run(work, lambda now: None)
    monkeypatch.setenv(bars.SWITCH, "0")
    await jobs.run(work)
    monkeypatch.delenv(bars.SWITCH)
    monkeypatch.setattr(bars, "FIRST_SECONDS", 1e9)
    await jobs.run(work)
    assert log.getvalue() == terminal.getvalue() == ""


async def test_the_cursor_comes_back_after_errors_and_concurrent_calls(stderr):
    def failing(job):
        raise KeyError(work(job))

    terminal = stderr(Terminal())
    results = await asyncio.gather(*map(jobs.run, [work, failing] * 4), return_exceptions=True)
    assert [type(result) for result in results] == [str, KeyError] * 4
    assert terminal.getvalue().count("\x1b[?25l") == terminal.getvalue().count("\x1b[?25h") > 0
    assert not bars._terminal.locked()
