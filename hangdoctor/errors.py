"""Failures that a user can act on. Each carries its remedy."""


class HangdoctorError(Exception):
    """`problem` says what failed and `remedy` what to do about it."""

    def __init__(self, problem: str, remedy: str) -> None:
        super().__init__(problem, remedy)
        self.problem = problem
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.problem} {self.remedy}"


class UsageError(HangdoctorError):
    """The arguments contradict each other or are out of range."""


class TargetError(HangdoctorError):
    """There is no such process, job or host to look at."""


class InputError(HangdoctorError):
    """A bundle, pasted text or rules file cannot be read."""


class OutputError(HangdoctorError):
    """A bundle cannot be written."""


class JobEndedError(TargetError):
    """No process of the job is left."""
