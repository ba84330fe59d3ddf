"""The counters of an RDMA port, by their files in its sysfs folder (Linux, ABI/stable/sysfs-class-infiniband)."""

BYTES_PER_COUNT = {
    "counters/port_xmit_data": 4,
    "counters/port_rcv_data": 4,
    # Amazon's EFA has only these.
    "hw_counters/tx_bytes": 1,
    "hw_counters/rx_bytes": 1,
}
LINK_DOWNED = "counters/link_downed"
# port_xmit_wait, out_of_sequence and the like are left out: congestion or a slow receiver raises them on a sound link.
ERRORS = (
    "counters/link_error_recovery",
    "counters/symbol_error",
    "counters/port_rcv_errors",
    "counters/port_xmit_discards",
    "counters/local_link_integrity_errors",
    "counters/excessive_buffer_overrun_errors",
    # mlx5's own. RoCE's lost packets show here.
    "hw_counters/local_ack_timeout_err",
    "hw_counters/req_transport_retries_exceeded",
)
COUNTERS = (*BYTES_PER_COUNT, LINK_DOWNED, *ERRORS)
ACTIVE = "ACTIVE"
