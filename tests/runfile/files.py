from internal_metrics.catalog import Catalog
from internal_metrics.runfile.lines import header_lines, record_line

NOON = 1_767_268_800  # 2026-01-01 12:00 UTC


def write_file(file, records, description=None, time=NOON):
    """A run file whose records were all written at `time`."""
    file.parent.mkdir(parents=True, exist_ok=True)
    lines = (record_line(record | {"time": time}) for record in records)
    file.write_bytes(header_lines(None, Catalog(prefix=""), description) + b"".join(lines))
    return file
