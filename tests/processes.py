"""Running a module in one or more new processes, as torchrun does, without importing torch again in each."""

import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
import tempfile
from multiprocessing.connection import wait
from pathlib import Path

TIMEOUT_SECONDS = 240


def find_unused_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_module(module, arguments=(), process_count=1, working_directory="."):
    """Run `module` as `__main__` on the CPU. The first process to fail stops the others."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    if process_count > 1:
        environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_unused_port())}
        environment |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(process_count))
    context = multiprocessing.get_context("forkserver")
    with tempfile.TemporaryDirectory() as log_directory:
        logs = [Path(log_directory, name) for name in ("stdout", "stderr")]
        running = {}
        for rank in range(process_count):
            ranks = dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) if process_count > 1 else {}
            process_arguments = (module, arguments, environment | ranks, os.path.abspath(working_directory), logs)
            process = context.Process(target=_run_as_main, args=process_arguments)
            process.start()
            running[process.sentinel] = process
        exit_code = 0
        try:
            while running and not exit_code:
                if not (finished := wait(list(running), TIMEOUT_SECONDS)):
                    raise subprocess.TimeoutExpired(module, TIMEOUT_SECONDS)
                process = running.pop(finished[0])
                process.join()
                exit_code = process.exitcode
        finally:
            for process in running.values():
                process.kill()
                process.join()
        return subprocess.CompletedProcess([module, *arguments], exit_code, *(log.read_text() for log in logs))


def _run_as_main(module, arguments, environment, working_directory, logs):
    os.environ.update(environment)
    os.chdir(working_directory)
    for descriptor, log in enumerate(logs, start=1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__", alter_sys=True)
