"""A process that runs one of our modules, talks to its parent over a `Channel`, and ends with it."""

import os
import select
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress

from foredraft.inference.transport.shared_memory import Channel, endpoints


class Child:
    """The parent's side."""

    def __init__(self, module: str, environment: Mapping[str, str] | None = None) -> None:
        near, far = endpoints()
        # Not multiprocessing, which would import the user's script again. In a session of its own Ctrl-C reaches
        # only us, and however we end, the closed socket ends the child.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, *map(str, far)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env=environment,
            pass_fds=far,
            start_new_session=True,
        )
        for descriptor in far:
            os.close(descriptor)
        self.channel = Channel(near)
        self.stop = weakref.finalize(self, _stop, self.process, self.channel)


def _stop(process: subprocess.Popen, channel: Channel) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    channel.close()


def channel_to_parent() -> Channel:
    """The child's side."""
    channel = Channel([int(argument) for argument in sys.argv[1:]])
    threading.Thread(target=_end_with_parent, args=[channel], daemon=True).start()
    return channel


def _end_with_parent(channel: Channel) -> None:
    """However the parent ends, and whatever we are busy with. The whole group goes, a compiler included."""
    hang_up = select.poll()
    hang_up.register(channel.socket, select.POLLHUP)
    hang_up.poll()
    os.killpg(os.getpid(), signal.SIGKILL)
