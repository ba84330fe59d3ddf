"""The data that flows from observation to verdict."""

from hangdoctor.model.capture import CAPTURE_FORMAT, Capture, Gap, GapKind, Input, Log, Loop, LoopKind, Machine, Silence, Snapshot, SourceLine, StackTable
from hangdoctor.model.gpu import Collective, Driver, FlightRecord, Gpu, GpuHolder, GpuSample, HolderKind, RasCommunicator, RasRank, Xid
from hangdoctor.model.process import Exit, FileKind, Frame, HeldSemaphore, LockKind, LockWait, OpenFile, Process, ProcessSample, Socket, Stack, SystemCall, Thread, ThreadSample, Value
from hangdoctor.model.verdict import Advice, Cause, Confidence, Culprit, EXIT_CODES, Evidence, GpuReport, HolderReport, HolderStatus, Link, RankGroup, Scan, StackGroup, State, VERDICT_FORMAT, Verdict, WaitsIn

__all__ = ['Advice', 'CAPTURE_FORMAT', 'Capture', 'Cause', 'Collective', 'Confidence', 'Culprit', 'Driver', 'EXIT_CODES', 'Evidence', 'Exit', 'FileKind', 'FlightRecord', 'Frame', 'Gap', 'GapKind', 'Gpu', 'GpuHolder', 'GpuReport', 'GpuSample', 'HolderKind', 'HeldSemaphore', 'HolderReport', 'HolderStatus', 'Input', 'Link', 'LockKind', 'LockWait', 'Log', 'Loop', 'LoopKind', 'Machine', 'OpenFile', 'Process', 'ProcessSample', 'RankGroup', 'RasCommunicator', 'RasRank', 'Scan', 'Silence', 'Snapshot', 'Socket', 'SourceLine', 'Stack', 'StackGroup', 'StackTable', 'State', 'SystemCall', 'Thread', 'ThreadSample', 'VERDICT_FORMAT', 'Value', 'Verdict', 'WaitsIn', 'Xid']
