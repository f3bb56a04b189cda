"""Every engine gives the values of one process on the same global batch."""

import math

import pytest

from ..engines import zero
from ..reference import mismatches
from ..support import values
from . import engines
from .ranks import launch

TWO = ["ddp", "fsdp1-flat", "fsdp1-orig", "fsdp2", "fsdp2-compiled", "tensor", "sequence", "context", "expert"]
TWO += ["fsdp1-flat-offload", "pipeline", "transformers_plan-tp", "transformers_plan-ep", "zero-1", "zero-2", "zero-3"]
PRECISIONS = [
    f"{stage}-{name}" for stage in range(4) for name in ("fp16", "static", "bf16", "autocast16", "autocastbf16")
]
PRECISIONS += ["0-fp16-fused", "0-static-fused", "0-bf16-fused", "0-fp16-scaling", "1-bf16-accumulate32"]
PRECISIONS += [f"{stage}-fp16-{option}" for stage in (1, 2, 3) for option in ("offload", "unmanaged")]
PRECISIONS += ["0-fp16-unwrapped", "2-fp16-unwrapped", "2-fp16-external"]
OVERFLOWS = [*(f"{stage}-{name}" for stage in (0, 2, 3) for name in ("fp16", "autocast16")), "2-static"]
MEMORY = ["3", "3-offload", "2-offload", "1-offload"]
ROUND_ROBIN = ["1", "2", "2-offload", "2-aligned"]
ZERO = {"gradients": PRECISIONS, "overflow": OVERFLOWS, "memory": MEMORY, "round_robin": ROUND_ROBIN}
FORGOTTEN = ["2", "3"]
ZERO |= {"forgotten": FORGOTTEN}
AUTOTP = ["autotp-0", "autotp-3"]  # they come last
FOUR = ["hsdp", "fsdp2_tensor", "pipeline", "autotp-2"]


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    scenarios = [
        *TWO,
        "three_four-dtensor",
        "three_four-zero",
        "gpt2_blocks-fsdp1",
        "gpt2_blocks-zero",
        "offload_devices",
    ]
    scenarios += [f"zero_case-{function}-{case}" for function, cases in ZERO.items() for case in cases]
    scenarios += ["zero_case-pipeline", *AUTOTP]
    return launch(engines.__name__, scenarios, 2, tmp_path_factory.mktemp("two"))


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    return launch(engines.__name__, FOUR, 4, tmp_path_factory.mktemp("four"))


def work(record, world):
    return record["scalars"]["throughput/tflops"] * record["scalars"]["throughput/step_seconds"] * world


def check_header(stated, whole, ranks, scenario):
    whole = {**whole, "ranks": ranks}
    if scenario == "expert":  # plain tensors do not show what the other rank holds
        del whole["parameters"], whole["trainable"]
    elif scenario == "pipeline":
        first = engines.Stage(engines.new_model(), first=True)
        count = sum(parameter.numel() for parameter in first.parameters())
        del whole["parameters"], whole["trainable"]
        whole |= {"class": "Stage", "parameters_of_this_stage": count, "trainable_of_this_stage": count}
    elif scenario.startswith("transformers_plan"):
        whole["name"] = scenario
    assert stated == whole


def check(records, scenario):
    is_dense = "tensor" in scenario or scenario.startswith(("sequence", "autotp"))
    alone = engines.alone("llama" if is_dense else engines.MOE)
    check_header(records[0]["model"], alone["model"], len(records), scenario)
    expected = values(alone, without=("throughput/", "tokens/est_"))
    if scenario.startswith("transformers_plan"):  # documented as absent
        expected = {tag: value for tag, value in expected.items() if "expert_act" not in tag}
    # A few float32 updates round either way.
    tolerances = {tag: {"rel": 0.12, "abs": 2e-3} for tag in expected if "lost_updates" in tag}
    if scenario == "expert":  # plain experts are sampled on each rank, so these are two estimates from other elements
        with_experts = [tag for tag in expected if "change_ratio" in tag and ("experts" in tag or "summary" in tag)]
        with_experts += [tag for tag in expected if any(other.startswith(f"{tag}.") for other in with_experts)]
        tolerances |= {tag: {"rel": 0.25} for tag in with_experts}
    if scenario in ("autotp-2", "autotp-3"):  # each rank's part is flattened, so these too are from other elements
        tolerances |= {tag: {"rel": 0.1} for tag in expected if "change_ratio" in tag}
    for record in records:
        assert not mismatches(record, {tag: value for tag, value in expected.items() if tag not in tolerances})
        for tag, tolerance in tolerances.items():
            assert record["scalars"][tag] == pytest.approx(expected[tag], **tolerance)
        assert values(
            record, without=("throughput/", "alerts/", "expert_rank_", "summary/expert_rank_")
        ).keys() - expected.keys() == {"tokens/est_global_batch"}
        if scenario != "context":  # no rank knows how many keys of a row are padding on the others
            assert work(record, len(records)) == pytest.approx(work(alone, 1))


@pytest.mark.xdist_group("two ranks")
@pytest.mark.parametrize("scenario", [*TWO, *AUTOTP])
def test_two_ranks(two, scenario):
    check(two(scenario), scenario)


@pytest.mark.slow
@pytest.mark.xdist_group("four ranks")
@pytest.mark.parametrize("scenario", FOUR)
def test_four_ranks(four, scenario):
    check(four(scenario), scenario)


@pytest.mark.xdist_group("two ranks")
def test_the_estimate_is_this_ranks_count_times_the_ranks(two):
    assert [record["scalars"]["tokens/est_global_batch"] for record in two("ddp")] == [30, 34]


@pytest.mark.xdist_group("two ranks")
def test_three_four_five(two):
    assert two("three_four-dtensor")[0]["weight_rms/model"] == pytest.approx(3.5355, abs=1e-4)
    assert two("three_four-zero")[0]["weight_rms/model"] == pytest.approx(3.5355, abs=1e-4)
    assert two("three_four-zero")[0]["grad_norm/total"] == pytest.approx(5)


@pytest.mark.xdist_group("two ranks")
@pytest.mark.parametrize("case", PRECISIONS)
def test_deepspeeds_gradients_are_unscaled_in_every_precision(two, case):
    for record in two(f"zero_case-gradients-{case}"):
        assert not mismatches(record, zero.reference(2), 1e-5)
        assert not record["alerts"]


@pytest.mark.xdist_group("two ranks")
@pytest.mark.parametrize("case", ROUND_ROBIN)
def test_round_robin_gradients_change_no_value(two, case):
    for reordered, plain in two(f"zero_case-round_robin-{case}"):
        assert {"grad_norm/transformer.h.1", "change_ratio/transformer.h.1"} <= plain["scalars"].keys()
        assert not mismatches(reordered, values(plain))


@pytest.mark.xdist_group("two ranks")
@pytest.mark.parametrize("case", OVERFLOWS)
def test_an_overflow_under_deepspeed_is_an_alert_only_if_the_scale_cannot_adapt(two, case):
    for record in two(f"zero_case-overflow-{case}"):
        assert not math.isfinite(record["scalars"]["grad_norm/total"])
        assert [alert["kind"] for alert in record["alerts"]] == ["nonfinite"] * case.endswith("static")


@pytest.mark.xdist_group("two ranks")
@pytest.mark.parametrize("case", MEMORY)
def test_zeros_gradients_are_read_where_they_lie(two, case):
    for peak_bytes, norm in two(f"zero_case-memory-{case}"):
        assert norm == pytest.approx(zero.WIDE)
        assert 0 < peak_bytes < zero.WIDE**2 / 2  # a byte for each of this rank's elements


@pytest.mark.xdist_group("two ranks")
@pytest.mark.parametrize("case", FORGOTTEN)
def test_parameters_that_zeros_optimizer_lacks_are_named(two, case):
    assert two(f"zero_case-forgotten-{case}") == [{("not_optimized", "transformer.h.0")}] * 2


@pytest.mark.xdist_group("two ranks")
def test_deepspeeds_pipeline(two):
    for record, expected in two("zero_case-pipeline"):
        assert not mismatches(record, expected)


@pytest.mark.xdist_group("two ranks")
@pytest.mark.parametrize("engine", ["fsdp1", "zero"])
def test_blocks_are_found_although_their_matrices_are_flat(two, engine):
    assert {"act_rms/transformer.h.0", "act_rms/transformer.h.1"} <= two(f"gpt2_blocks-{engine}")[0].keys()


@pytest.mark.xdist_group("two ranks")
def test_fsdp_names_its_device_under_offload(two):
    assert [device and device.type for device in two("offload_devices")[0]] == [None, None, "cpu", "cpu"]
