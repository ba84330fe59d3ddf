"""The records that torch and NCCL keep of their collectives."""
