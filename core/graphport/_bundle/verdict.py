"""What a list of checks amounts to. Every command, report and exit status takes it from here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from graphport._bundle.manifest import Assumption, Check
from graphport._support.messages import UnavailableError, VerificationError


@dataclass(frozen=True)
class Verdict:
    """The sum of some ``checks``, with the ``assumptions`` that no check can cover."""

    checks: Sequence[Check]
    assumptions: Sequence[Assumption] = ()

    @property
    def status(self) -> Literal["passed", "failed", "not run"]:
        if self._with("failed"):
            return "failed"
        return "not run" if self._with("not run") else "passed"

    def __str__(self) -> str:
        if self.status == "passed":
            backends = dict.fromkeys(check.backend for check in self.checks if check.backend)
            line = f"Verified against the source, on {' and '.join(backends)}"
        elif self.status == "failed":
            line = "Verification failed"
        else:
            line = f"Not verified: these checks were not run: {_names(self._with('not run'))}"
        if self.assumptions:
            line += f". Assumed, and not checked: {'; '.join(map(str, self.assumptions))}"
        return line

    def rows(self) -> list[tuple[str, str, str]]:
        """The checks as a table for people."""
        several = len({check.backend for check in self.checks} - {None}) > 1
        return [
            (c.status, f"{c.name} ({c.backend})" if c.backend and several else c.name, c.detail)
            for c in self.checks
        ]

    def require_no_fault(self, fix: str) -> None:
        """Raise, with ``fix``, for a check that failed or that better input would decide."""
        if failed := self._with("failed"):
            # Checks follow the data's way, so the first is nearest to the cause.
            first, *others = failed
            also = ", ".join(dict.fromkeys(check.name for check in others))
            cause = f"The {first.name} check failed{_where(first)}: {first.detail}."
            raise self._error(first, cause + (f" Also failed: {also}." if others else ""), fix)
        for check in self._with("not run"):
            if check.needs:
                cause = f"The {check.name} check cannot decide{_where(check)}: {check.detail}."
                raise self._error(check, cause, check.needs)

    def require_all_run(self) -> None:
        """Raise ``UnavailableError`` for a check that this machine cannot run."""
        if left := self._with("not run"):
            raise UnavailableError(
                f"No check failed, but these were not run: {_names(left)}.",
                "The list of checks gives each reason. Run this where that is available.",
            )

    def _with(self, status: str) -> list[Check]:
        return [check for check in self.checks if check.status == status]

    def _error(self, check: Check, cause: str, fix: str) -> VerificationError:
        error = VerificationError(cause, fix)
        error.stage, error.checks = f"verify ({check.name})", tuple(self.checks)
        return error


def _where(check: Check) -> str:
    return f" on {check.backend}" if check.backend else ""


def _names(checks: Sequence[Check]) -> str:
    return ", ".join(dict.fromkeys(check.name + _where(check) for check in checks))
