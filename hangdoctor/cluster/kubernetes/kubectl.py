"""Runs kubectl, in bounded time, and passes its own errors on."""

import concurrent.futures
import subprocess
import time
from collections.abc import Sequence
from typing import NamedTuple

from hangdoctor.errors import TargetError

ASKING_S = 10.0
_MOST_CHARACTERS = 500
# kubectl 1.34 sends one request for each name, and holds itself to five a second after the first ten.
_NAMES_IN_A_BATCH = 10
_BATCHES_AT_ONCE = 8


class Refused(TargetError):
    """kubectl has ended with an error, so nothing was changed."""


def _complaint(text: str) -> str:
    """Return kubectl's last lines, without its warnings and the log lines in which it repeats each attempt."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    own = [line for line in lines if not line.startswith("Warning:") and not line[1:5].isdigit()]
    return " ".join((own or lines)[-3:])[:_MOST_CHARACTERS].rstrip(".")


class Kubectl(NamedTuple):
    namespace: str | None = None
    context: str | None = None

    def words(self, *arguments: str) -> list[str]:
        chosen = (f"--{name}={value}" for name, value in self._asdict().items() if value is not None)
        return ["kubectl", *chosen, *arguments]

    def run(self, *arguments: str, limit_s: float = ASKING_S, given: str = "") -> str:
        try:
            done = subprocess.run(
                self.words(*arguments), input=given, capture_output=True, text=True, errors="replace", timeout=limit_s
            )
        except OSError as error:
            remedy = "Install it, or run hangdoctor inside the pod."
            raise TargetError(f"Cannot run kubectl: {error.strerror}.", remedy) from None
        except subprocess.TimeoutExpired:
            remedy = "Check that `kubectl get pods` works, with no prompt."
            raise TargetError(f"kubectl {arguments[0]} did not answer within {limit_s:.0f} s.", remedy) from None
        if done.returncode:
            remedy = "Check --pods, --namespace and --context, and your rights there."
            raise Refused(f"kubectl {arguments[0]} failed: {_complaint(done.stderr)}.", remedy)
        return done.stdout


def run_in_batches(
    kubectl: Kubectl, arguments: Sequence[str], names: Sequence[str], limit_s: float
) -> list[tuple[Sequence[str], str | TargetError]]:
    """Return each batch's names, with kubectl's output or its error. A batch that fails does not stop the others."""
    until = time.monotonic() + limit_s

    def run(batch: Sequence[str]) -> str | TargetError:
        try:
            return kubectl.run(*arguments, *batch, limit_s=max(0, until - time.monotonic()))
        except TargetError as error:
            return error

    batches = [names[start : start + _NAMES_IN_A_BATCH] for start in range(0, len(names), _NAMES_IN_A_BATCH)]
    with concurrent.futures.ThreadPoolExecutor(_BATCHES_AT_ONCE) as executor:
        return list(zip(batches, executor.map(run, batches), strict=True))
