"""What nvidia-smi prints, drivers 390 to 610."""

from hangdoctor.formats.gpu.nvidia_smi.query_csv import parse_csv
from hangdoctor.formats.gpu.nvidia_smi.query_log import parse_logs
from hangdoctor.formats.gpu.nvidia_smi.table import parse_tables
from hangdoctor.model import Driver


def parse(text: str) -> list[Driver]:
    """Return a table for each time that nvidia-smi was run."""
    return [*parse_tables(text), *parse_logs(text), *filter(None, [parse_csv(text)])]
