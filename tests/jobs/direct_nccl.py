"""NVIDIA's libnccl through ctypes, with no process group, as inference engines call it. See tests/standin/nccl."""

import contextlib
import ctypes
import multiprocessing
import os
import socket
import struct
import time
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

INT8, INT64, FLOAT16, FLOAT32, BFLOAT16 = 0, 4, 6, 7, 9
_SUM = 0
_SO_ATTACH_FILTER, _BYTES_RECEIVED_AT = 26, 128

cuda = nccl = None


class UniqueId(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_byte * 128)]


def check(status):
    if status:
        raise RuntimeError(f"NCCL error {status}")


def wait_for_file(name):
    while not Path(name).exists():
        time.sleep(0.02)


def write_file(name, data):
    Path(f"new.{name}").write_bytes(data)
    Path(f"new.{name}").rename(name)


def meet(name, rank, size):
    """Wait until every rank has come here, without NCCL."""
    Path(f"{name}.{rank}").touch()
    for other in range(size):
        wait_for_file(f"{name}.{other}")


def _unique_id(name, rank):
    if rank == 0:
        check(nccl.ncclGetUniqueId(byref(made := UniqueId())))
        write_file(f"id.{name}", bytes(made))
    wait_for_file(f"id.{name}")
    return UniqueId.from_buffer_copy(Path(f"id.{name}").read_bytes())


class Communicator:
    """The ranks that give one name form one communicator. Calls return at once; `synchronize` waits for them."""

    def __init__(self, rank, size, name="world", stream=None):
        self.handle, self.stream, self.buffer = c_void_p(), stream or c_void_p(), c_void_p()
        if stream is None:
            cuda.cuStreamCreate(byref(self.stream), 0)
        cuda.cuMemAlloc_v2(byref(self.buffer), c_size_t(1 << 30))
        check(nccl.ncclCommInitRank(byref(self.handle), size, _unique_id(name, rank), rank))

    def _call(self, function, count, dtype, *options):
        check(function(self.buffer, self.buffer, c_size_t(count), dtype, *options, self.handle, self.stream))

    def broadcast(self, count, dtype=FLOAT32, root=0):
        self._call(nccl.ncclBroadcast, count, dtype, root)

    def reduce(self, count, dtype=FLOAT32, root=0):
        self._call(nccl.ncclReduce, count, dtype, _SUM, root)

    def all_gather(self, count, dtype=FLOAT32):
        self._call(nccl.ncclAllGather, count, dtype)

    def reduce_scatter(self, count, dtype=FLOAT32):
        self._call(nccl.ncclReduceScatter, count, dtype, _SUM)

    def all_reduce(self, count, dtype=FLOAT32):
        self._call(nccl.ncclAllReduce, count, dtype, _SUM)

    def send(self, count, peer):
        check(nccl.ncclSend(self.buffer, c_size_t(count), FLOAT32, peer, self.handle, self.stream))

    def recv(self, count, peer):
        check(nccl.ncclRecv(self.buffer, c_size_t(count), FLOAT32, peer, self.handle, self.stream))

    def synchronize(self):
        cuda.cuStreamSynchronize(self.stream)

    def error(self):
        check(nccl.ncclCommGetAsyncError(self.handle, byref(error := ctypes.c_int())))
        return error.value

    def capture(self, function):
        graph = c_void_p()
        cuda.cuStreamBeginCapture_v2(self.stream, 0)
        function()
        cuda.cuStreamEndCapture(self.stream, byref(graph))
        return graph

    def replay(self, graph):
        cuda.cuGraphLaunch(graph, self.stream)


def cut_incoming_data():
    """Drop every packet for this process's sockets that have received over a megabyte, as a failed switch would."""
    drop = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError), socket.fromfd(int(name), socket.AF_INET, socket.SOCK_STREAM) as end:
            details = end.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
            if struct.unpack_from("Q", details, _BYTES_RECEIVED_AT)[0] > 1 << 20:
                end.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", 1, ctypes.addressof(drop)))


def _start(worker, rank, size, own_node):
    global cuda, nccl
    if own_node:
        os.environ["NCCL_HOSTID"] = f"node{rank}"  # NCCL then uses the network between ranks
    cuda, nccl = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL("libnccl.so.2")
    cuda.cuCtxSetDevice(rank)
    write_file(f"pid.{rank}", str(os.getpid()).encode())
    worker(rank, size)


def launch(worker, size=3, own_node=False):
    """Run `worker(rank, size)` in a process for each rank. No variable gives the rank. Its PID is in pid.RANK."""
    context = multiprocessing.get_context("fork")
    workers = [context.Process(target=_start, args=(worker, rank, size, own_node)) for rank in range(size)]
    for process in workers:
        process.start()
    for process in workers:
        process.join()
