"""Records of collectives: torch's Flight Recorder and watchdog, and NCCL's RAS service."""
