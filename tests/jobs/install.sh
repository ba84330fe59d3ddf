#!/bin/bash
# install.sh FOLDER: makes the environment of the on_*.py jobs (4.5 GB). Then set TEST_FRAMEWORKS_PYTHON=FOLDER/bin/python.
# on_brokers.py also needs redis-server on PATH.
set -euo pipefail
python3.11 -m venv "$1"
"$1/bin/pip" install -q torch==2.13.0
DS_BUILD_OPS=0 DS_ACCELERATOR=cpu "$1/bin/pip" install -q torch==2.13.0 -r "$(dirname "$0")/requirements.txt"
"$1/bin/pip" install -q --no-deps vllm==0.35.0 xgrammar==0.2.9
# vLLM's kernels need CUDA, and its model is a stand-in here.
find "$1"/lib/python3.11/site-packages/vllm -name '*.so' -delete
