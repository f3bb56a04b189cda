"""Bytes and seconds, for reading."""


def size(count: float) -> str:
    """As in "1.5 GiB"."""
    power = next((power for power in (4, 3, 2, 1) if count >= 1024**power), 0)
    return f"{_rounded(count / 1024**power)} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def duration(seconds: float) -> str:
    """As in "2.5 min"."""
    length, unit = (3600, "h") if seconds >= 7200 else (60, "min") if seconds >= 120 else (1, "s")
    return f"{_rounded(seconds / length)} {unit}"


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"
