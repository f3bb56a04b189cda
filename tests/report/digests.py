"""Read what a page would draw, without a browser."""

import base64
import gzip
import json
import re

from internal_metrics.report.digest import digest
from internal_metrics.report.page import NUMBERS
from internal_metrics.runfile.locate import locate


def digest_of(path, numbers=NUMBERS):
    return digest(locate(path), numbers)


def data_of(page):
    """The digests in a page."""
    packed = re.search(r'id="data">([^<]*)<', page.read_text(encoding="utf-8"))[1]
    return json.loads(gzip.decompress(base64.b64decode(packed)))["runs"]


def curves(run):
    """tag -> curve."""
    return {f"{family}/{layer}": curve for family, layers in run["scalars"] for layer, curve in layers}


def extremes(axis, curve, end):
    """step -> value, for the "low" or "high" end of a thinned curve's band."""
    return {first + at: value for first, at, value in zip(axis["first"], curve[f"{end}At"], curve[end], strict=True)}
