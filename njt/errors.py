"""How njt says no."""


class Unsupported(NotImplementedError):
    """A rule cannot run its op on these operands. The router adds the op, the shapes and the way out."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.located = False

    def locate(self, op: str, operands: str) -> None:
        """Name the innermost op that failed."""
        if not self.located:
            self.located = True
            self.args = (
                f"{op} is not supported on {operands}: {self.args[0]}. Run it on x.to_padded(), "
                "on x.values(), or on each sequence of x.unbind().",
            )
