"""CI tries every case. Elsewhere the slow unit tests take a fixed sample, which keeps tests/unit quick."""

import os

IS_THOROUGH = bool(os.environ.get("CI"))
