"""Under emulation, have the host's own Python generate the code, which is several times as fast.

The passes, and the code itself, still run on the emulated CPU. `.ci/arm` sets this up.
"""

import contextlib
import os
import pickle
import subprocess
import sys
from pathlib import Path

from graphrt.runtime import compiler


def send(message, pipe):
    pipe.write(pickle.dumps(message))
    pipe.flush()


def delegate(python):
    # Without the packages that are for the emulated CPU.
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent.parent)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    host = subprocess.Popen([python, __file__], env=environment, **pipes)

    def make_image(planned, signature, target, arrays):
        send((planned, signature, target, arrays), host.stdin)
        if isinstance(reply := pickle.load(host.stdout), Exception):
            raise reply
        image, made = reply
        arrays |= {key: compiler._aligned(x) for key, x in made.items() if key not in arrays}
        return image

    compiler.make_image = make_image


if __name__ == "__main__":
    with contextlib.suppress(EOFError):
        while True:
            *request, arrays = pickle.load(sys.stdin.buffer)
            try:
                send((compiler.make_image(*request, arrays), arrays), sys.stdout.buffer)
            except Exception as error:
                send(error, sys.stdout.buffer)
