"""The program of a local worker. Its argument is the descriptor of its line to the driver."""

import os
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from threading import Thread

from advfrontier.engine.executor import Desk


def serve(descriptor: int) -> None:
    line, desk, messages = Connection(descriptor), Desk(), SimpleQueue[bytes]()
    # A process that the model starts must not hold the line open after this one has died.
    os.set_inheritable(descriptor, False)
    os.register_at_fork(after_in_child=line.close)

    def listen() -> None:
        try:
            with suppress(EOFError, OSError):
                while True:
                    messages.put(line.recv_bytes())
            desk.clear()
            sys.stdout.flush()
        finally:
            os.killpg(os.getpid(), signal.SIGKILL)

    Thread(target=listen, daemon=True).start()
    while True:
        answer = desk.answer(messages.get())
        with suppress(OSError):
            line.send_bytes(answer)


if __name__ == "__main__":
    serve(int(sys.argv[1]))
