"""CI tries every recording. Elsewhere the slow tests take a fixed sample, which keeps tests/unit quick."""

import os

from tests.support import recordings

IS_THOROUGH = bool(os.environ.get("CI"))
RECORDINGS_TO_TRY = recordings.names() if IS_THOROUGH else recordings.names()[::12]
