"""vLLM with tensor parallelism, on the stand-in GPU. All but the model is vLLM's own.

The model waits as vLLM's GPU runner does: a step only queues its work, its all-reduce goes to NCCL past torch, and only
the output rank waits for the result.
"""

import ctypes
import math
import os
import signal

import on_vllm
from scenario import main, ready, scenario

_FLOAT = 7
# The engine's poll for its workers lasts 5 s, and has to be seen to end.
_HOW = {"flags": ["--window", 6], "spins": True}


class _UniqueId(ctypes.Structure):
    _fields_ = [("name", ctypes.c_char * 128)]


def launch(seconds, works):
    ctypes.CDLL("libcuda.so.1").standinLaunch(None, ctypes.c_double(seconds), works)


def _output_class(cuda):
    from vllm.v1.outputs import AsyncModelRunnerOutput

    class Output(AsyncModelRunnerOutput):
        def __init__(self, output):
            self.output, self.event = output, ctypes.create_string_buffer(16)
            cuda.cuEventRecord(self.event, None)

        def get_output(self):
            cuda.cuEventSynchronize(self.event)
            return self.output

        def get_kv_connector_output(self):
            return None

    return Output


def _worker_class(step):
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
    from vllm.v1.outputs import ModelRunnerOutput

    class Worker(on_vllm.worker_class(step)):
        def init_device(self):
            super().init_device()
            size = self.parallel_config.world_size
            init_distributed_environment(size, self.rank, self.distributed_init_method, self.local_rank, "gloo")
            ensure_model_parallel_initialized(size, 1)
            cuda, self.nccl, self.comm = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL("libnccl.so.2"), ctypes.c_void_p()
            cuda.cuCtxSetDevice(self.rank)
            cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(2 << 30))
            self.nccl.ncclCommInitRank(ctypes.byref(self.comm), size, _UniqueId(b"tp"), self.rank)
            self.output_class = _output_class(cuda)

        def execute_model(self, scheduled):
            self.ids = list(scheduled.num_scheduled_tokens)
            if not self.ids:
                return ModelRunnerOutput(req_ids=[], sampled_token_ids=[])
            self.tokens += 1
            step(self.rank, self.tokens)
            launch(0.05, works=True)
            self.nccl.ncclAllReduce(None, None, ctypes.c_size_t(4096), _FLOAT, 0, self.comm, None)

        def sample_tokens(self, grammar):
            return self.output_class(ModelRunnerOutput(req_ids=self.ids, sampled_token_ids=[[7] for _ in self.ids]))

    return Worker


def serve(fault, scheduling="--async-scheduling"):
    """Rank 1 calls `fault` in each step from the fifth on."""

    def step(rank, number):
        if rank == 1 and number == 5:
            ready()
        if rank == 1 and number >= 5:
            fault()

    on_vllm.serve(step, make_worker=_worker_class, options=f"--tensor-parallel-size 2 {scheduling}")


@scenario(cause="unknown", rank=None, says="have queued too", no_line="any rank's kernel may be the one", **_HOW)
def kernel_never_ends():
    serve(lambda: launch(math.inf, works=False))


@scenario(cause="unknown", rank=None, says="have queued too", no_line="any rank's kernel may be the one", **_HOW)
def kernel_never_ends_without_asynchronous_scheduling():
    serve(lambda: launch(math.inf, works=False), "--no-async-scheduling")


@scenario("unknown", says="GPU 1", **_HOW)
def long_kernel_works():
    serve(lambda: launch(3600, works=True))


@scenario(cause="rank_exited", rank=1, says="out of memory", no_line="the worker is back at its queue", **_HOW)
def worker_runs_out_of_memory():
    def allocate():
        import torch

        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    serve(allocate)


@scenario(cause="stopped", rank=1, **_HOW)
def worker_is_stopped():
    serve(lambda: os.kill(os.getpid(), signal.SIGSTOP))  # here


@scenario("progressing")
def generates():
    serve(lambda: None)


if __name__ == "__main__":
    main(globals())
