"""One line of `buzzactors doctor`."""

import attrs


@attrs.frozen
class Finding:
    check: str
    found: str
    cure: str = ""  # empty if all is well
    is_warning: bool = False  # the bot works without the cure

    @property
    def ok(self) -> bool:
        return not self.cure or self.is_warning

    @property
    def text(self) -> str:
        return f"{self.found}; {self.cure}" if self.cure else self.found

    @classmethod
    def of_error(cls, check: str, error: Exception) -> "Finding":
        """Our errors end in their cure, after a semicolon or a colon."""
        for separator in ("; ", ": "):
            found, _, cure = str(error).rpartition(separator)
            if found:
                return cls(check, found, cure)
        return cls(check, "it is wrong", str(error))
