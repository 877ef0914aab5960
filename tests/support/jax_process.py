"""A second process for the tests that run torchax, since importing torchax breaks torch.compile."""

import importlib
import os
import pickle
import subprocess
import sys
import traceback


class JaxProcess:
    """Starts on first use and then serves every test, because its imports take longer than most tests do."""

    def __init__(self):
        self._process = None

    def call(self, name, *arguments):
        """Return the result of `module.function(*arguments)`, for a `name` in `support`. Fail if it raises."""
        if self._process is None:
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            command = [sys.executable, "-m", __name__]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        try:
            pickle.dump((name, arguments), self._process.stdin)
            self._process.stdin.flush()
            result, failure = pickle.load(self._process.stdout)
        except BaseException:  # After a crash or an interrupt, the next test gets a new process.
            self.close()
            raise
        assert failure is None, failure
        return result

    def close(self):
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.communicate()


def serve():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a test prints must not mix with the answers.
    while sys.stdin.buffer.peek():
        name, arguments = pickle.load(sys.stdin.buffer)
        module, _, function = name.rpartition(".")
        try:
            answer = getattr(importlib.import_module(f"support.{module}"), function)(*arguments), None
        except Exception:
            answer = None, traceback.format_exc()
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    serve()
