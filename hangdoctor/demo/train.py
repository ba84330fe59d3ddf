"""A training loop and its checkpoint thread take two locks in opposite orders."""

import ctypes
import os
import threading

PR_SET_PTRACER = 0x59616D61
weights_lock, metrics_lock = threading.Lock(), threading.Lock()
checkpoint_due, checkpoint_begun = threading.Event(), threading.Event()


def write_checkpoint() -> None:
    checkpoint_due.wait()
    with metrics_lock:
        checkpoint_begun.set()
        with weights_lock:
            print("checkpoint written")


def train() -> None:
    for step in range(1000):
        with weights_lock:
            if step == 5:
                checkpoint_due.set()
                checkpoint_begun.wait()
            with metrics_lock:
                print("step", step)


if __name__ == "__main__":
    # Under Yama, this lets hangdoctor read the demo without sudo.
    ctypes.CDLL(None).prctl(PR_SET_PTRACER, ctypes.c_ulong(os.getppid()), 0, 0, 0)
    threading.Thread(target=write_checkpoint, name="checkpoint", daemon=True).start()
    train()
