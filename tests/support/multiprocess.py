"""Runs a command as several hosts on one machine: processes with CPU devices, connected over loopback."""

import json
import os
import socket
import subprocess
import sys

from data_prep.execution.process_group import get_process_group
from tests.tiny import ROOT
from webseg_jax.cli import main

COMMAND_SEPARATOR = "-- end of command --"
_TIMEOUT_SECONDS = 300


def launch_processes(arguments, process_count=2, device_count=2, module="webseg_jax"):
    """Starts `python -m module` once per host, with `device_count` devices each."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        coordinator = f"127.0.0.1:{listener.getsockname()[1]}"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(device_count), "GLOO_SOCKET_IFNAME": "lo"}

    def start_process(process_index):
        command = [sys.executable, "-m", module, *arguments]
        if process_count > 1:
            command += ["--distributed", "--coordinator", coordinator]
            command += ["--num-processes", process_count, "--process-id", process_index]
        return subprocess.Popen(
            list(map(str, command)),
            cwd=ROOT,
            env=environment,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    return [start_process(process_index) for process_index in range(process_count)]


def wait_for_processes(processes, expected_status=0):
    """Returns each process's output. `expected_status=None` accepts any exit status."""
    try:
        outputs = [process.communicate(timeout=_TIMEOUT_SECONDS)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    if expected_status is not None:
        assert {process.returncode for process in processes} == {expected_status}, "\n".join(outputs)[-4000:]
    return outputs


def launch_command_sequence(commands):
    """Runs several commands in one pair of hosts, which saves the start-up time of a pair per command.

    Each command is (environment variables, arguments). `{process_index}` in an argument is substituted.
    """
    return launch_processes([json.dumps(commands, default=str)], module=__name__)


def _run_command_sequence(commands, cluster_arguments):
    for index, (environment, arguments) in enumerate(commands):
        os.environ.update(environment)
        process_index = str(get_process_group().process_index)
        arguments = [argument.replace("{process_index}", process_index) for argument in arguments]
        # The first command connects the hosts. A failing command exits the process.
        main(arguments + cluster_arguments if index == 0 else arguments)
        print(COMMAND_SEPARATOR, flush=True)


if __name__ == "__main__":
    _run_command_sequence(json.loads(sys.argv[1]), sys.argv[2:])
