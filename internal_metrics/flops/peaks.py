"""The peak TFLOPS of a GPU: dense 16-bit tensor arithmetic with float32 accumulation.

No maker's data sheet was opened. The figures are from these tables, which cite them:

    TT  pytorch/torchtitan, b5bcd76c6, torchtitan/tools/utils.py
    NC  karpathy/nanochat, 92d63d4, nanochat/common.py
    VL  volcengine/verl, b178a3cd5, verl/utils/flops_counter.py
    CO  mosaicml/composer, 640518880, composer/callbacks/speed_monitor.py
    ME  stas00/ml-engineering, 744d01e, compute/accelerator/README.md
    GI  152334H/gpu-table, 8a01f05, gpu_consts.py. Its GeForce rows are halved here, for float32 accumulation
    OI  allenai/open-instruct, e6c3044aa, open_instruct/utils.py
    PR  AMD-AGI/Primus, fd1eeabb, primus/backends/torchtitan/patches/peak_flops_patches.py
    BM  bytedance/ByteMLPerf, byte_mlperf/backends/MIGRAPHX/README.md

The counts of multiprocessors are from ME and GI, and for AMD from ROCm/ROCm, 671d2ace,
docs/reference/gpu-arch-specs.rst. They are given only for devices that can be partitioned.
"""

import re
from typing import NamedTuple

import torch


class Peak(NamedTuple):
    """One whole device, as torch sees it."""

    tflops: float
    multiprocessors: int | None = None


# An entry applies if the device's name has all of its words. Of several, the one with the most words does.
PEAKS = {
    "V100 SXM2": Peak(125),  # CO
    "V100 PCIE": Peak(112),  # CO
    "V100S": Peak(130),  # CO
    "T4": Peak(65),  # CO, GI
    "A10": Peak(125),  # CO, GI
    "A10G": Peak(70),  # GI
    "A30": Peak(165),  # NC
    "A40": Peak(149.7),  # NC, VL, GI
    "A100": Peak(312, 108),  # TT, NC, VL, GI
    "A800": Peak(312),  # NC, VL
    "L4": Peak(121),  # NC, GI
    "L20": Peak(119.5),  # VL
    "L40": Peak(181),  # VL, GI
    "L40S": Peak(362),  # TT, NC, VL, GI
    "H20": Peak(148),  # TT, VL
    "H100": Peak(989, 132),  # TT, NC, VL, GI
    "H100 PCIE": Peak(756, 114),  # TT, NC, GI
    "H100 NVL": Peak(835),  # TT, NC
    "H800": Peak(989),  # VL
    "H800 PCIE": Peak(756),  # NC
    "H200": Peak(989, 132),  # TT, NC, VL
    "H200 NVL": Peak(836),  # NC
    "GH200": Peak(989),  # ME
    "B200": Peak(2250),  # TT, NC, VL
    "B300": Peak(2250),  # TT, ME
    "GB200": Peak(2500),  # TT, NC, VL
    "GB300": Peak(2500),  # TT, ME
    "TITAN RTX": Peak(130.5),  # GI
    "QUADRO RTX 6000": Peak(130.5),  # GI
    "RTX 2080 TI": Peak(56.9),  # GI
    "RTX 3070": Peak(40.6),  # GI
    "RTX 3080": Peak(59.5),  # GI
    "RTX 3080 TI": Peak(68.2),  # GI
    "RTX 3090": Peak(71),  # NC, GI
    "RTX 3090 TI": Peak(80),  # GI
    "RTX 4080": Peak(97.5),  # GI
    "RTX 4090": Peak(165.2),  # NC, GI
    "RTX 5090": Peak(209.5),  # NC
    "RTX A4000": Peak(76.7),  # GI
    "RTX A4500": Peak(94.6),  # GI
    "RTX A5000": Peak(111.1),  # GI
    "RTX A6000": Peak(154.8),  # TT, GI
    "RTX 6000 ADA": Peak(364.2),  # GI
    "RTX PRO 6000": Peak(503.8),  # OI
    "MI210": Peak(181),  # BM
    "MI250X": Peak(191.5, 110),  # TT; torch sees each of a card's two dies as a device
    "MI250": Peak(181, 104),  # half of NC's and ME's
    "MI300A": Peak(980.6, 228),  # NC
    "MI300X": Peak(1307.4, 304),  # NC
    "MI325X": Peak(1307.4, 304),  # NC
    "MI350X": Peak(2300, 256),  # PR
    "MI355X": Peak(2500, 256),  # TT, NC, ME
}
_OTHER_PRODUCT = {"LAPTOP", "MOBILE", "MAX", "TI", "SUPER", "D"}  # as in "RTX 4090 Laptop GPU" and "RTX 4090 D"
_VIRTUAL = re.compile(r"-\d+[ABCQ]$")  # a vGPU profile, as in "A10-4Q"


class UnknownPeak(LookupError):
    """Says why a device's peak is not known."""


def peak_tflops(name: str, multiprocessors: int) -> float:
    """The peak of the device with this name. A partition, such as a MIG slice, gets its share of the whole."""
    words = set(re.findall(r"[A-Z0-9]+", name.upper()))
    matches = [entry for entry in PEAKS if words.issuperset(entry.split())]
    matches = [entry for entry in matches if not words & _OTHER_PRODUCT.difference(entry.split())]
    if not matches:
        raise UnknownPeak(f"the peak of {name} is not known")
    if _VIRTUAL.search(name):
        raise UnknownPeak(f"{name} is a virtual GPU, and its share of the whole device is not known")
    # "MI250X/MI250" names two products, which differ in their multiprocessors.
    tflops, whole = PEAKS[max(matches, key=lambda e: (len(e.split()), PEAKS[e].multiprocessors == multiprocessors))]
    if whole is None:
        if "MIG" in words:
            raise UnknownPeak(f"{name} is a MIG slice, and its share of the whole device is not known")
        return tflops
    return tflops * multiprocessors / whole if "MIG" in words or 2 * multiprocessors <= whole else tflops


def device_peak_tflops(device: torch.device) -> float:
    """The peak of one of this process's devices."""
    if device.type != "cuda":
        raise UnknownPeak("this device's peak is not known")
    properties = torch.cuda.get_device_properties(device)
    return peak_tflops(properties.name, properties.multi_processor_count)
