"""Tests of quota assignment and surplus allocation, against recorded negotiator logs and invariants."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.ad_builders import read_cases
from userprio.condor.config.loader import build_negotiator_config
from userprio.core.errors import Error
from userprio.core.negotiator.allocation import compute_allocation
from userprio.core.negotiator.pool import Submitter, compute_submitter_shares

GROUP_NAMES = ("a", "b", "c", "a.x", "a.y", "b.x", "a.x.p", "a.x.q")


@pytest.mark.parametrize("case", read_cases("quota-cases.jsonl.gz"), ids=lambda case: case["name"])
def test_allocation_of_recorded_case_matches_negotiator(case):
    assignments = (line.partition("=") for line in case["config"].splitlines())
    config = build_negotiator_config({knob.strip(): text for knob, _, text in assignments}).validate()
    allocation = compute_allocation(config, case["pool_size"], case["demand"], case.get("usage", {}))

    assert list(allocation.group_entries) == list(case["expected"])
    for group_name, expected_fields in case["expected"].items():
        entry, group_limit = allocation.group_entries[group_name], allocation.group_limits[group_name]
        expected_details = case["details"][group_name]
        actual_fields = {field_name: getattr(entry, field_name) for field_name in expected_fields}
        assert actual_fields == pytest.approx(expected_fields, rel=1e-9, abs=1e-9)
        assert config.groups[group_name].surplus_policy == expected_details["surplus_policy"]
        assert group_limit.sort_key == pytest.approx(expected_details["sort_key"], rel=1e-5)
        if expected_details["limit"] == "nan":  # A defect of the negotiator, which is not reproduced.
            assert math.isfinite(group_limit.limit)
        elif expected_details["limit"] is None:
            assert group_limit.limit is None
        else:
            assert group_limit.limit == pytest.approx(expected_details["limit"], rel=1e-5, abs=1e-5)
    # The order of ties is unspecified, so keys are compared instead of names.
    actual_sort_keys = [allocation.group_limits[group_name].sort_key for group_name in allocation.order]
    expected_sort_keys = [allocation.group_limits[group_name].sort_key for group_name in case["negotiation_order"]]
    assert actual_sort_keys == pytest.approx(expected_sort_keys, rel=1e-6)


def test_surplus_above_a_request_is_redistributed_in_second_pass():
    """The example in the docstring of `userprio.core.negotiator.surplus`."""
    quota_knobs = {"GROUP_QUOTA_a": "50", "GROUP_QUOTA_b": "30", "GROUP_QUOTA_c": "20"}
    config = build_negotiator_config({"GROUP_NAMES": "a b c", "GROUP_ACCEPT_SURPLUS": "true"} | quota_knobs)
    entries = compute_allocation(config, 100, {"a": 10, "b": 100, "c": 25}, {}).group_entries
    assert [entries[group_name].allocated for group_name in "abc"] == pytest.approx([10, 65, 25])


@st.composite
def draw_knobs(draw):
    """Draw every knob for `GROUP_NAMES` except the list of names itself."""
    boolean_texts = st.sampled_from(["true", "false"])
    knobs = {
        knob: draw(boolean_texts)
        for knob in ("NEGOTIATOR_ALLOW_QUOTA_OVERSUBSCRIPTION", "NEGOTIATOR_USE_SLOT_WEIGHTS", "GROUP_AUTOREGROUP_c")
    }
    for group_name in GROUP_NAMES:
        knobs[f"GROUP_QUOTA_{group_name}"] = draw(st.just("") | st.integers(0, 150).map(str))
        knobs[f"GROUP_QUOTA_DYNAMIC_{group_name}"] = str(draw(st.integers(0, 100)) / 100)
        knobs[f"GROUP_ACCEPT_SURPLUS_{group_name}"] = draw(boolean_texts)
    return knobs


@given(
    knobs=draw_knobs(),
    shuffled_names=st.permutations(GROUP_NAMES),
    pool_size=st.integers(0, 400),
    demand=st.fixed_dictionaries(dict.fromkeys([*GROUP_NAMES, "<none>"], st.integers(0, 300))),
)
def test_allocation_of_random_pool_is_bounded_and_independent_of_name_order(knobs, shuffled_names, pool_size, demand):
    allocation, shuffled_allocation = (
        compute_allocation(build_negotiator_config(knobs | {"GROUP_NAMES": " ".join(names)}), pool_size, demand, {})
        for names in (GROUP_NAMES, shuffled_names)
    )
    for group_name, entry in allocation.group_entries.items():
        if not (group_name == "<none>" and allocation.config.autoregroup):
            assert entry.allocated <= entry.requested + 1e-9
        assert entry.allocated == shuffled_allocation.group_entries[group_name].allocated
    if not allocation.config.allows_oversubscription:
        assert allocation.total_allocated <= pool_size + 1e-9


@pytest.mark.parametrize(
    ("limits", "expected_shares"), [({}, [9, 3]), ({"floor": 5}, [7, 5]), ({"ceiling": 1}, [11, 1])]
)
def test_submitter_shares_follow_priority_between_floor_and_ceiling(limits, expected_shares):
    submitters = [Submitter("a", 100.0, requested=99), Submitter("b", 300.0, requested=99, **limits)]
    assert list(compute_submitter_shares(submitters, 12).values()) == pytest.approx(expected_shares)


@pytest.mark.parametrize(
    "group_names",
    [[".".join("a" * depth) for depth in range(1, 66)], [f"g{index}" for index in range(100_001)]],
    ids=["deep", "large"],
)
def test_group_tree_above_size_limit_raises_error(group_names):
    assert len(build_negotiator_config({"GROUP_NAMES": " ".join(group_names[:-1])}).groups) == len(group_names)
    with pytest.raises(Error, match="the limit is"):
        build_negotiator_config({"GROUP_NAMES": " ".join(group_names)})
