"""vLLM's server, engine, scheduler and executor. Its wheel has no kernels for a CPU, so the model is a stand-in."""

import json
import os
import signal
import sys
import threading
from pathlib import Path

from scenario import compute, free_port, main, outside, ready, scenario

_USERS = """
import json, threading, time, urllib.request
print(flush=True)
URL = "http://127.0.0.1:{port}"

def complete(tokens):
    body = dict(model="model", prompt=[1, 2, 3], max_tokens=tokens, ignore_eos=True, stream={stream})
    headers = {{"Content-Type": "application/json"}}
    urllib.request.urlopen(urllib.request.Request(URL + "/v1/completions", json.dumps(body).encode(), headers)).read()
    open("answered", "w").close()

asked = False
while True:
    time.sleep(1)
    try:
        urllib.request.urlopen(URL + "/health").read()
    except OSError:
        continue
    if not asked:
        asked = threading.Thread(target=complete, args=({tokens},)).start() or True
"""
_MODEL = {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_size": 64, "intermediate_size": 64,
    "vocab_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1, "max_position_embeddings": 2048,
}  # fmt: skip
_VARIABLES = {
    "VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    "VLLM_CACHE_ROOT": ".", "VLLM_CONFIG_ROOT": ".",
}  # fmt: skip


def worker_class(step):
    import torch
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

    class Worker(WorkerBase):
        tokens = 0

        def init_device(self):
            self.device = torch.device("cpu")

        def load_model(self, **options):
            pass

        def get_kv_cache_layer_configs(self):
            return {}

        def get_supported_kv_cache_layouts(self):
            return ["LBNHC"]

        def initialize_from_config(self, config):
            pass

        def compile_or_warm_up_model(self):
            return CompilationTimes(0.0, 0.0)

        def get_supported_tasks(self):
            return ("generate",)

        def execute_model(self, scheduled):
            ids = list(scheduled.num_scheduled_tokens)
            self.tokens += len(ids)
            step(self.tokens)
            return ModelRunnerOutput(req_ids=ids, sampled_token_ids=[[7] for _ in ids])

    return Worker


def serve(step, tokens=2000, stream=False, make_worker=worker_class, options=""):
    port = free_port()
    outside(_USERS.format(port=port, tokens=tokens, stream=stream))
    os.environ.update(_VARIABLES)
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(_MODEL))
    import vllm.triton_utils
    from vllm.entrypoints.launchers.api_server.entry import main as api_server
    from vllm.model_executor.models import ModelRegistry, llama
    from vllm.platforms.cpu import CpuPlatform

    ModelRegistry.register_model("LlamaForCausalLM", llama.LlamaForCausalLM)
    check = CpuPlatform.check_and_update_config

    def check_without_kernels(config):
        vllm.triton_utils.HAS_TRITON = True
        check(config)
        config.scheduler_config.async_scheduling = "--async-scheduling" in options
        vllm.triton_utils.HAS_TRITON = False
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"

    CpuPlatform.check_and_update_config = staticmethod(check_without_kernels)
    CpuPlatform.update_block_size_for_backend = staticmethod(lambda config: None)
    sys.modules["__main__"].Worker = make_worker(step)
    sys.argv[1:] = (
        "--model model --skip-tokenizer-init --enforce-eager --worker-cls __main__.Worker --model-impl vllm "
        f"--no-enable-prefix-caching --host 127.0.0.1 --port {port} {options}"
    ).split()
    api_server()


# The engine's poll for its workers lasts 5 s, and has to be seen to end.
@scenario(cause="lock_cycle", says="1 request unanswered for", flags=["--window", 6])
def worker_is_deadlocked_in_a_stream():
    lock = threading.Lock()

    def step(tokens):
        if tokens == 5:
            with lock:
                ready()
                with lock:  # here
                    pass

    serve(step, stream=True)


@scenario(cause="stopped", says="1 request unanswered for", flags=["--window", 6])
def worker_is_stopped():
    def step(tokens):
        if tokens == 5:
            ready()
            os.kill(os.getpid(), signal.SIGSTOP)  # here

    serve(step)


@scenario("progressing")
def generates():
    def step(tokens):
        compute(0.05)
        if tokens == 5:
            ready()

    serve(step)


if __name__ == "__main__":
    main(globals())
