"""Whose code a file is: the standard library's, a framework's, another package's, or the user's own."""

import functools
import re
import sys
from typing import Literal

Owner = Literal["stdlib", "framework", "package", "user"]

FRAMEWORKS = frozenset(
    {
        "accelerate", "aiohttp", "anyio", "boto3", "botocore", "click", "cv2", "datasets", "deepspeed", "diffusers",
        "fastapi", "filelock", "fsspec", "grpc", "horovod", "httpcore", "httpx", "huggingface_hub", "hydra",
        "ipykernel", "IPython", "jax", "joblib", "keras", "lightning", "lightning_fabric", "lightning_utilities",
        "megatron", "multiprocess", "numpy", "pandas", "peft", "PIL", "pytorch_lightning", "ray", "requests",
        "scipy", "sglang", "sklearn", "starlette", "tensorboard", "tensorflow", "torch", "torchdata", "torchvision",
        "tqdm", "transformers", "triton", "trl", "typer", "urllib3", "uvicorn", "uvloop", "vllm", "wandb", "zmq",
    }
)  # fmt: skip
ML_PACKAGES = re.compile(
    r"torch\w*|triton|nvidia_(nccl|cudnn|cuda_runtime)\w*|(pytorch_)?lightning|accelerate|deepspeed|transformers|trl"
    r"|datasets|vllm|sglang|ray|jax(lib)?|tensorflow|keras|horovod|megatron_core|flash_attn|numpy|mpi4py|cupy\w*"
)

_INSTALLED = re.compile(r"(?:site|dist)-packages/([^/.]+)")
_STANDARD = re.compile(r"/lib(?:64)?/(?:python|pypy)\d[\d.]*t?/|^<frozen |^<string>$|^<built-in")
# Modules that a user's own script is often named after.
_COMMON_NAMES = {"code", "profile", "parser", "types", "test", "trace", "tokenize", "token"}


@functools.lru_cache(maxsize=65536)
def owner(file: str) -> Owner:
    if installed := _INSTALLED.findall(file):
        return "framework" if installed[-1] in FRAMEWORKS else "package"
    if _STANDARD.search(file):
        return "stdlib"
    # py-spy prints a path from its package on: torch/nn/module.py, threading.py.
    top, slash, _ = file.partition("/")
    if slash and top in FRAMEWORKS:
        return "framework"
    name = top.removesuffix(".py")
    return "stdlib" if name in sys.stdlib_module_names and name not in _COMMON_NAMES else "user"


def is_library(file: str) -> bool:
    return owner(file) in ("stdlib", "framework")
