"""Find out why a GPU job is stuck. The names below are the whole public API."""

import importlib
from typing import TYPE_CHECKING

from hangdoctor.errors import HangdoctorError
from hangdoctor.version import __version__

if TYPE_CHECKING:
    from hangdoctor.api.capturing import capture
    from hangdoctor.api.diagnosis import diagnose
    from hangdoctor.api.loading import load
    from hangdoctor.api.saving import save
    from hangdoctor.model import Capture, Verdict
    from hangdoctor.watch.launch.in_process import Watchdog

__all__ = ["Capture", "HangdoctorError", "Verdict", "Watchdog", "__version__", "capture", "diagnose", "load", "save"]

# Loaded on first use: a training job that imports Watchdog, and every probe process, pays only for what it needs.
_HOMES = {
    "Capture": "model",
    "Verdict": "model",
    "Watchdog": "watch.launch.in_process",
    "capture": "api.capturing",
    "diagnose": "api.diagnosis",
    "load": "api.loading",
    "save": "api.saving",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'hangdoctor' has no attribute {name!r}")
    return getattr(importlib.import_module(f"hangdoctor.{_HOMES[name]}"), name)
