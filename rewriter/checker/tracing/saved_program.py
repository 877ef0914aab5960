"""Runs a saved program in a process that cannot import the rewriter. That process runs this file as a script."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import IO, Any

import torch


class SavedProgram:
    """Calls the program that `save` writes to the path that it is given. Its state lasts from call to call."""

    def __init__(self, save: Callable[[str], Any], is_compiled: bool = False) -> None:
        with tempfile.TemporaryDirectory(prefix="rewriter-check-") as folder:
            save(path := os.path.join(folder, "model.pt2"))
            command = [sys.executable, "-P", __file__, path, "aoti" if is_compiled else "export"]
            # Without this, AOTInductor runs a program on sizes that it was not compiled for.
            environment = os.environ | {"AOTI_RUNTIME_CHECK_INPUTS": "1"}
            self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
            self._answer()

    def __call__(self, *tensors: torch.Tensor) -> Any:
        _send((torch.get_rng_state(), tensors), self.process.stdin)
        return self._answer()

    def _answer(self) -> Any:
        assert self.process.stdout is not None
        if not self.process.stdout.peek(1):  # type: ignore[attr-defined]
            raise RuntimeError(f"the process that runs the saved program ended with status {self.process.wait()}")
        answer = pickle.load(self.process.stdout)
        if isinstance(answer, str):
            raise RuntimeError(answer)
        return answer


def _send(message: Any, pipe: IO[bytes] | None) -> None:
    assert pipe is not None
    pipe.write(pickle.dumps(message))
    pipe.flush()


def _serve(path: str, kind: str) -> None:
    """Answer with `None` once the program is loaded, and then with each call's result. An error is sent as text."""
    sys.modules["rewriter"] = None  # type: ignore[assignment]
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    try:
        program = torch._inductor.aoti_load_package(path) if kind == "aoti" else torch.export.load(path).module()
    except Exception as error:
        return _send(f"it does not load without the rewriter: {error}", answers)
    _send(None, answers)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        random_state, tensors = pickle.load(sys.stdin.buffer)
        torch.set_rng_state(random_state)
        try:
            with torch.no_grad():
                _send(list(program(*tensors)), answers)
        except Exception as error:
            _send(f"{type(error).__name__}: {error}", answers)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
