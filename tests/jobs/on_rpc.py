"""A parameter server and its trainer, on torch.distributed.rpc."""

import threading
import time

from scenario import launch, main, ready, scenario


def call(function):
    rank = launch(2, GLOO_SOCKET_IFNAME="lo")
    from torch.distributed import rpc

    options = rpc.TensorPipeRpcBackendOptions(
        num_worker_threads=2, rpc_timeout=3600, _transports=["uv"], _channels=["basic"]
    )
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2, rpc_backend_options=options)
    if rank == 1:
        rpc.rpc_sync("worker0", function)
    rpc.shutdown()


def await_a_full_batch():
    ready()
    threading.Event().wait()  # here


def roll_out():
    ready()
    for step in range(10**6):
        time.sleep(0.1)


@scenario(cause="queue_starved", rank=0, spins=True)
def call_waits_for_ever():
    call(await_a_full_batch)


@scenario(("progressing", "slow"))
def call_takes_long():
    call(roll_out)


if __name__ == "__main__":
    main(globals())
