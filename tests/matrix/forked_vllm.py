"""Forks vLLM's engines from one process that has done the imports, which would otherwise be half of the matrix's time.

An engine runs the same program over the same connections as one that `children.spawn` starts.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Pipe
from pathlib import Path

import psutil
from support.ranks import ROOT

from megatron_rl.engines import children, process
from megatron_rl.engines.rpc import serving

ADDRESS = "MATRIX_FORK_SERVER"
"""The environment variable with the path of the fork server's socket."""
PROGRAM = "import sys; from matrix.forked_vllm import serve; serve(int(sys.argv[1]))"


@contextlib.contextmanager
def fork_server():
    """Start the process that engines are forked from, and yield its address."""
    variables = process.environment(range(1))
    variables["PYTHONPATH"] = os.pathsep.join([str(ROOT / "tests/support/vllm_plugin"), variables["PYTHONPATH"]])
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        address = str(Path(folder, "socket"))
        listener.bind(address)
        listener.listen()
        command = [sys.executable, "-u", "-c", PROGRAM, str(listener.fileno())]
        with subprocess.Popen(command, env=variables, pass_fds=[listener.fileno()], stdin=subprocess.DEVNULL) as server:
            yield address
            server.kill()


def serve(descriptor):
    """Fork an engine for each connection, with the descriptors that come over it. Reply with the engine's id."""
    serving._preload_backend("vllm")
    # The system then removes the engines that have ended.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.socket(fileno=descriptor)
    while True:
        connection, _ = listener.accept()
        _, descriptors, _, _ = socket.recv_fds(connection, 1, 2)
        if os.fork() == 0:
            try:
                os.setsid()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                listener.close()
                with connection:
                    connection.sendall(str(os.getpid()).encode())
                serving.main(*descriptors)
            finally:
                os._exit(1)
        connection.close()
        for each in descriptors:
            os.close(each)


class Engine:
    """What the product uses of a `Popen`, for a process that is not this one's child."""

    def __init__(self, pid):
        self.pid = pid

    @property
    def returncode(self):
        return None if psutil.pid_exists(self.pid) else -signal.SIGKILL

    def poll(self):
        return self.returncode

    def wait(self):
        while self.poll() is None:
            time.sleep(0.01)


def spawn(_output=None, listener=None):
    """Take the place of `children.spawn`."""
    ours, theirs = Pipe()
    with theirs, socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ[ADDRESS])
        socket.send_fds(connection, [b"?"], [theirs.fileno(), *([listener.fileno()] if listener else [])])
        return children.Child(Engine(int(connection.recv(32))), ours)
