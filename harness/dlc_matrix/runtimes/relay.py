"""A cell's two streams: all that it prints on standard output, and its events on standard error."""

from dlc_matrix.runtimes.protocol import Output

# The cell keeps its own time limit. This is for one that is too stuck to.
GRACE_SECONDS = 30


class Relay:
    def __init__(self, output: Output) -> None:
        self._output = output
        self._pending = b""
        # How many bytes of the events file have been passed on.
        self.given = 0

    def feed(self, printed: bytes | None, relayed: bytes | None) -> None:
        if printed:
            self._output.log(printed)
        if relayed:
            *lines, self._pending = (self._pending + relayed).split(b"\n")
            for line in lines:
                if line.startswith(b"{"):
                    self.given += len(line) + 1
                    self._output.event(line)
                else:  # the entry script's own traceback, or the init process's complaint
                    self._output.log(line + b"\n")
