"""Devices by the names that their drivers give."""

import pytest

from internal_metrics.flops.peaks import UnknownPeak, peak_tflops


@pytest.mark.parametrize(
    ("name", "multiprocessors", "expected"),
    [
        ("NVIDIA L4", 58, 121),
        ("NVIDIA L40", 142, 181),
        ("NVIDIA L40S", 142, 362),
        ("NVIDIA H20-3e", 78, 148),
        ("NVIDIA H200", 132, 989),
        ("NVIDIA H200 NVL", 132, 836),
        ("NVIDIA H100 80GB HBM3", 132, 989),
        ("NVIDIA H100 PCIe", 114, 756),
        ("NVIDIA A10", 72, 125),
        ("NVIDIA A10G", 80, 70),
        ("NVIDIA A100-SXM4-80GB", 108, 312),
        ("NVIDIA A40", 84, 149.7),
        ("NVIDIA RTX A4000", 48, 76.7),
        ("NVIDIA B200", 148, 2250),
        ("NVIDIA GB200", 152, 2500),
        ("Tesla V100-PCIE-32GB", 80, 112),
        ("Tesla V100S-PCIE-32GB", 80, 130),
        ("NVIDIA GeForce RTX 4090", 128, 165.2),
        ("NVIDIA GeForce RTX 3090", 82, 71),
        ("NVIDIA GeForce RTX 3090 Ti", 84, 80),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 188, 503.8),
        ("NVIDIA RTX 6000 Ada Generation", 142, 364.2),
        ("Quadro RTX 6000", 72, 130.5),
        ("AMD Instinct MI350X", 256, 2300),
        ("AMD Instinct MI250X/MI250", 110, 191.5),
        ("AMD Instinct MI250X/MI250", 104, 181),
        ("NVIDIA A100 80GB PCIe MIG 1g.10gb", 14, 312 * 14 / 108),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", 16, 989 * 16 / 132),
        ("AMD Instinct MI300X", 38, 1307.4 / 8),
    ],
)
def test_known(name, multiprocessors, expected):
    assert peak_tflops(name, multiprocessors) == pytest.approx(expected)


@pytest.mark.parametrize(
    "name",
    [
        "RTX A1000",
        "T400",
        "GeForce RTX 4090 Laptop GPU",
        "GeForce RTX 4090 D",
        "GeForce RTX 3070 Ti",
        "GeForce RTX 3080 Ti Laptop GPU",
        "GeForce RTX 4080 SUPER",
        "RTX PRO 6000 Blackwell Max-Q Workstation Edition",
        "RTX A5000 Laptop GPU",
        "A10-4Q",
        "A100-4-20C",
        "A30 MIG 1g.6gb",
    ],
)
def test_unknown(name):
    with pytest.raises(UnknownPeak, match=name):
        peak_tflops(f"NVIDIA {name}", 14)
