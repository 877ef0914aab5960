import functools
import linecache
import os
import pickle
import sys
import threading
import time

import pytest

from rewriter.processes import ProcessError, ProcessTimeout, run_forked, run_fresh

RUNNERS = pytest.mark.parametrize("run", [run_forked, run_fresh])


@RUNNERS
def test_the_result_comes_from_another_process(run):
    assert run(os.getpid, 60) not in (None, os.getpid())


@RUNNERS
def test_an_error_is_told_in_one_line(run):
    with pytest.raises(ProcessError, match="^crashed with status 1: ZeroDivisionError: integer division"):
        run(functools.partial(divmod, 1, 0), 60)


@RUNNERS
def test_a_job_that_hangs_is_killed(run):
    with pytest.raises(ProcessTimeout, match="timed out after 0.5 s"):
        run(functools.partial(time.sleep, 600), 0.5)


def test_a_new_interpreter_gets_its_path_and_its_environment(tmp_path):
    (tmp_path / "colorsys.py").write_text("import os\nname = os.environ['NAME']\n")
    job = functools.partial(eval, "__import__('colorsys').name")
    assert run_fresh(job, 60, [tmp_path], {"NAME": "own"}) == "own"


def test_a_job_that_cannot_be_pickled_starts_no_process():
    with pytest.raises(pickle.PicklingError, match="lock"):
        run_fresh(threading.Lock().locked, 60)


def test_a_function_from_a_notebook_keeps_its_source(monkeypatch):
    text, path = "def job():\n    import inspect\n    return inspect.getsource(job)\n", "/no/such/cell.py"
    monkeypatch.setitem(linecache.cache, path, (len(text), None, text.splitlines(keepends=True), path))
    scope = {"__name__": "__main__"}
    exec(compile(text, path, "exec"), scope)
    assert run_fresh(scope["job"], 60, sys.path) == text
