"""Processes that run functions for this one. A crash or a hang costs one answer, not the run."""

import multiprocessing
import traceback


class Failure(Exception):
    """Its text is one line."""


def _summary(error):
    where = traceback.extract_tb(error.__traceback__)[-1]
    text = " ".join(str(error).split())[:300]
    if isinstance(error, Failure):
        return text
    return f"{type(error).__name__}: {text} ({where.filename.rpartition('/')[2]}:{where.lineno})"


def _serve(pipe):
    while True:
        try:
            function, arguments = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send((function(*arguments), None))
        except Exception as error:
            pipe.send((None, _summary(error)))


class Here:
    """In place of a worker, for a profiler or a debugger."""

    def ask(self, function, *arguments):
        try:
            return function(*arguments)
        except Exception as error:
            raise Failure(_summary(error)) from error

    def stop(self):
        pass


class Worker:
    """After any failure it begins afresh, since a kernel's fault leaves CUDA unusable."""

    def __init__(self, patience_seconds):
        self._patience_seconds, self._process, self._pipe = patience_seconds, None, None

    def _start(self, module):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([module])  # so that torch is imported once for all
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end,), daemon=True)
        self._process.start()
        far_end.close()

    def ask(self, function, *arguments):
        if self._process is None:
            self._start(function.__module__)
        try:
            self._pipe.send((function, arguments))
            is_in_time = self._pipe.poll(self._patience_seconds)
            late = None, f"no answer in {self._patience_seconds} s"
            answer, failure = self._pipe.recv() if is_in_time else late
        except (EOFError, OSError):
            self._process.join(5)
            answer, failure = None, f"the process ended with status {self._process.exitcode}"
        if failure is not None:
            self.stop()
            raise Failure(failure)
        return answer

    def stop(self):
        if process := self._process:
            self._process = None
            process.kill()
