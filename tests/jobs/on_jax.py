"""JAX on the CPU, with gloo between its processes. No variable gives their ranks."""

import multiprocessing
import os
import queue
import subprocess
import sys

from scenario import free_port, main, ready, scenario

os.environ["JAX_PLATFORMS"] = "cpu"


def launch(count):
    """Returns the process's id and the coordinator's address in each process."""
    if sys.argv[2:]:
        return int(sys.argv[2]), sys.argv[3]
    address = f"127.0.0.1:{free_port()}"
    for each in [subprocess.Popen([sys.executable, *sys.argv, str(number), address]) for number in range(count)]:
        each.wait()
    sys.exit()


def join(number, address, size, before=lambda: None):
    import jax

    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    before()
    jax.distributed.initialize(address, size, number, cluster_detection_method="deactivate")


def meet():
    from jax.experimental import multihost_utils

    multihost_utils.process_allgather(1.0)


@scenario(cause="queue_starved", waits_in="collective", rank=1, ready=2)
def starved_process():
    number, address = launch(2)
    join(number, address, 2)
    meet()
    ready()
    if number:
        queue.Queue().get()  # here
    meet()


@scenario(cause="rendezvous", waits_in="collective", rank=2, ready=2, no_line="that process was never started")
def missing_process():
    join(*launch(2), 3, before=ready)


@scenario("progressing", ready=2)
def late_process():
    number, address = launch(2)

    def prepare():
        ready()
        total = 0
        for each in range(10**12 * number):
            total += each

    join(number, address, 2, before=prepare)


@scenario(cause="rank_exited", waits_in="collective", rank=1, ready=2, no_line="its main function has ended")
def process_left():
    number, address = launch(2)
    join(number, address, 2)
    meet()
    ready()
    if number == 0:
        meet()


def multiply(in_child):
    import jax.numpy as jnp

    if in_child:
        ready()
    return float((jnp.ones((900, 900)) @ jnp.ones((900, 900))).sum())  # here


@scenario(cause="lock_abandoned", says="did not survive a fork")
def forked_after_start():
    multiply(False)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.map(multiply, [True])


@scenario(cause="rank_mismatch", rank=0, ready=2)
def first_process_syncs_alone():
    number, address = launch(2)
    join(number, address, 2)
    meet()
    ready()
    if number == 0:
        from jax._src.distributed import global_state

        global_state.client.wait_at_barrier("checkpoint", 10**7)  # here
    meet()


@scenario(cause="queue_starved")
def callback_waits_on_a_queue():
    import jax

    def fetch(step):
        ready()
        return queue.Queue().get()  # here

    result = jax.ShapeDtypeStruct((), "float32")
    print(jax.jit(lambda step: jax.pure_callback(fetch, result, step) * 2)(1.0))


if __name__ == "__main__":
    main(globals())
