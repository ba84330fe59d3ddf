"""The sample jobs in tests/jobs, with the verdict that each should get."""

import importlib.util
import sys

from tests.support.harness import JOBS


def _expectations():
    sys.path.insert(0, str(JOBS))
    try:
        for name in ("locks", "threads", "loops", "disguised", "parties", "processes", "files", "training", "gpus"):
            spec = importlib.util.spec_from_file_location(f"sample_{name}", JOBS / f"{name}.py")
            spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
            yield from (
                (f"{name}.{key}", each.expected) for key, each in vars(module).items() if hasattr(each, "expected")
            )
    finally:
        sys.path.remove(str(JOBS))


EXPECTED = dict(_expectations())


def start(lab, name, **options):
    expected = EXPECTED[name]
    still = expected["state"] in ("hung", "idle") and not expected.get("spins")
    return lab.scenario(name, ready=expected.get("ready", 1), still=still, **options)
