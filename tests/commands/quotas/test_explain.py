"""Tests of `quotas --explain` and of ceilings in starvation, on synthetic dumps with computable results."""

import json

import pytest

from tests.support.ad_builders import DAY, HOUR, T0, format_long_ad, make_job_ad, make_submitter_ad, map_column_by_key
from userprio import api
from userprio.core.negotiator.pool import Submitter
from userprio.store.database import open_writer
from userprio.store.negotiators import register_negotiator
from userprio.store.samples import load_submitter_sample, save_submitter_sample

NO_SURPLUS_CONFIG = "GROUP_NAMES = physics, biology\nGROUP_QUOTA_physics = 8\nGROUP_QUOTA_biology = 16\n"
SURPLUS_CONFIG = NO_SURPLUS_CONFIG + "GROUP_ACCEPT_SURPLUS = true\n"
ANN, BOB, CY = "physics.ann@x", "physics.bob@x", "biology.cy@x"
DEFAULT_ACCOUNTANT_ATTRIBUTES = frozendict(
    Priority=500.0, PriorityFactor=1000.0, WeightedAccumulatedUsage=0.0, WeightedResourcesUsed=0.0
)


def make_accountant_dump(timestamp, attributes_by_submitter, **slots_by_group):
    """Return a flat accountant ad. Each value of `slots_by_group` is a pair of requested slots and slots in use."""
    slots_by_group = dict.fromkeys(("<none>", "physics", "biology"), (0, 0)) | slots_by_group
    ads = [
        {"Name": f'"{group_name}"', "IsAccountingGroup": "true", "SubtreeQuota": 24.0}
        | {"Requested": float(requested), "WeightedResourcesUsed": float(in_use)}
        for group_name, (requested, in_use) in slots_by_group.items()
    ]
    ads += [
        {"Name": f'"{submitter_name}"', "IsAccountingGroup": "false"} | attributes
        for submitter_name, attributes in attributes_by_submitter.items()
    ]
    flat_ad = {
        f"{attribute}{ad_number}": value
        for ad_number, ad in enumerate(ads, 1)
        for attribute, value in (DEFAULT_ACCOUNTANT_ATTRIBUTES | ad).items()
    }
    return format_long_ad(flat_ad | {"LastUpdate": timestamp, "NumSubmittors": len(ads)})


@pytest.fixture
def ingest_pool_state(ingest_ads):
    """A function that stores a pool of 24 slots. `job_counts` has each submitter's running and idle job counts."""

    def ingest_state(job_counts, attributes_by_submitter=None, config_text=SURPLUS_CONFIG):
        attributes_by_submitter = {name: {} for name in job_counts} | (attributes_by_submitter or {})
        ingest_ads(make_accountant_dump(T0, attributes_by_submitter), config=config_text, pool_size=24)
        ingest_ads(
            *(
                make_submitter_ad(name, T0 + 1, idle_count, running_count)
                for name, (running_count, idle_count) in job_counts.items()
            )
        )

    return ingest_state


def load_explanation(name, **options):
    """Return the explanation of `name`, and verify its public keys."""
    explanation = api.quotas(explain=name, **options).facts["explanation"]
    assert list(explanation) == ["group", "limited_by", "setting", "sentences"]
    return explanation


def load_limiting_factor(name, **options):
    return load_explanation(name, **options)["limited_by"]


def load_explanation_text(name):
    return " ".join(load_explanation(name)["sentences"])


def load_physics_starved_hours():
    return map_column_by_key(api.report().rows, "group", "starved_hours")["physics"]


def test_explain_only_submitter_at_ceiling_reports_ceiling_instead_of_quota(ingest_pool_state):
    ingest_pool_state({ANN: (4, 96), CY: (7, 93)}, {ANN: {"Ceiling": 4}, CY: {"Ceiling": 7}})
    for name in ("physics", ANN, "ann", "ANN@x", "physics.ann"):
        text = load_explanation_text(name)
        assert load_limiting_factor(name) == "ceiling"
        assert text.endswith(f"`userprio -setceiling {ANN} -1`.")
        assert "siblings" not in text
    assert map_column_by_key(api.quotas(explain="ann").rows, "group", "requested")["physics"] == 100


@pytest.mark.parametrize(
    ("job_counts", "attributes_by_submitter", "config_text", "expected_submitter_factor", "expected_group_factor"),
    [
        ({ANN: (3, 0)}, {}, SURPLUS_CONFIG, "demand", "demand"),
        ({ANN: (3, 0), BOB: (5, 9)}, {}, NO_SURPLUS_CONFIG, "demand", "own flag"),
        ({ANN: (3, 50)}, {}, NO_SURPLUS_CONFIG, "matching", "matching"),
        ({ANN: (3, 50)}, {ANN: {"Ceiling": 4}}, NO_SURPLUS_CONFIG, "matching", "matching"),
        ({ANN: (3, 5), BOB: (0, 1)}, {ANN: {"Ceiling": 3}}, NO_SURPLUS_CONFIG, "ceiling", "matching"),
        # A second round, if there is one, redistributes the unused allocation of biology.
        ({ANN: (8, 50), CY: (2, 50)}, {}, SURPLUS_CONFIG, "matching", "matching"),
        ({ANN: (8, 50), CY: (2, 50)}, {}, NO_SURPLUS_CONFIG, "own flag", "own flag"),
        ({ANN: (8, 50), CY: (2, 50)}, {}, SURPLUS_CONFIG + "GROUP_QUOTA_MAX_ALLOCATION_ROUNDS = 1", "pool", "pool"),
        ({ANN: (8, 50)}, {}, NO_SURPLUS_CONFIG + "GROUP_AUTOREGROUP = true", "matching", "matching"),
        ({ANN: (8, 50), CY: (16, 50)}, {}, SURPLUS_CONFIG, "pool", "pool"),
        ({ANN: (2, 4), CY: (22, 50)}, {}, SURPLUS_CONFIG, "claims", "claims"),
        ({ANN: (0, 9), BOB: (8, 9)}, {ANN: {"Priority": 50000.0}}, NO_SURPLUS_CONFIG, "priority", "own flag"),
        ({ANN: (2, 9), BOB: (6, 9)}, {ANN: {"Priority": 1500.0}}, NO_SURPLUS_CONFIG, "priority", "own flag"),
        ({ANN: (0, 9), BOB: (8, 9)}, {BOB: {"Floor": 8, "Priority": 900.0}}, NO_SURPLUS_CONFIG, "priority", "own flag"),
        # A peer's better priority is not the factor if usage is equal, or if the peer's demand is small.
        ({ANN: (4, 9), BOB: (4, 9)}, {ANN: {"Priority": 510.0}}, NO_SURPLUS_CONFIG, "own flag", "own flag"),
        ({ANN: (7, 9), BOB: (1, 0)}, {ANN: {"Priority": 50000.0}}, NO_SURPLUS_CONFIG, "own flag", "own flag"),
        ({"phyiscs.ann@x": (0, 4), CY: (24, 50)}, {}, SURPLUS_CONFIG, "group name", "demand"),
        ({"zzz.ann@x": (0, 4), CY: (24, 50)}, {}, SURPLUS_CONFIG, "group name", "demand"),
        ({"phyiscs.ann@x": (0, 4)}, {}, SURPLUS_CONFIG, "matching", "demand"),
        ({"ann@x": (0, 4), CY: (24, 50)}, {}, SURPLUS_CONFIG, "siblings", "demand"),
    ],
)
def test_explain_observed_pool_reports_limiting_factor(
    ingest_pool_state,
    job_counts,
    attributes_by_submitter,
    config_text,
    expected_submitter_factor,
    expected_group_factor,
):
    ingest_pool_state(job_counts, attributes_by_submitter, config_text)
    assert load_limiting_factor("ann") == expected_submitter_factor
    assert load_limiting_factor("physics") == expected_group_factor


def test_explain_submitter_reports_priority_rank_and_recovery_time(ingest_pool_state, run_cli):
    attributes_by_submitter = {
        ANN: {"Priority": 800.0, "PriorityFactor": 100.0, "Floor": 1, "Ceiling": 20},
        BOB: {"Priority": 200.0},
        "physics.idle@x": {"Priority": 1.0},
    }
    ingest_pool_state({ANN: (1, 9), BOB: (7, 9)}, attributes_by_submitter)
    text = load_explanation_text("ann")
    assert "800: a real priority of 8 times a factor of 100" in text
    assert "it ranks 2 of 2" in text
    assert "a floor of 1 and a ceiling of 20" in text
    assert "recover to 0.5 in 4 days" in text
    assert f"priority of {BOB} in 2 days" in text
    [submitter_facts] = json.loads(run_cli("quotas", "--explain", "ann", "--format", "json").out)["submitters"]
    assert submitter_facts["group"] == "physics"
    assert submitter_facts["real_priority"] == 8
    assert submitter_facts["rank"] == 2
    assert submitter_facts["recovery_hours"] == 96


def test_explain_user_in_several_groups_reports_group_with_most_idle_slots(ingest_pool_state):
    ingest_pool_state({ANN: (8, 9), "biology.ann@x": (2, 0), "ann@x": (0, 0)}, config_text=NO_SURPLUS_CONFIG)
    facts = api.quotas(explain="ann").facts
    assert {row["submitter"] for row in facts["submitters"]} == {ANN, "biology.ann@x"}
    assert facts["explanation"]["group"] == "physics"
    assert facts["explanation"]["limited_by"] == "own flag"


@pytest.mark.parametrize("name", ["physics", "ann"])
def test_explain_lists_every_group_above_its_allocation(ingest_pool_state, name):
    other_groups = [f"g{index}" for index in range(8)]
    config_text = f"GROUP_NAMES = physics {' '.join(other_groups)}\nGROUP_QUOTA_physics = 8\n"
    ingest_pool_state({ANN: (0, 8)} | {f"{group}.u@x": (3, 0) for group in other_groups}, config_text=config_text)
    text = load_explanation_text(name)
    for group in other_groups:
        assert f"{group} (3)" in text


def test_explain_with_overrides_reports_steady_state_instead_of_matching(ingest_pool_state):
    ingest_pool_state({ANN: (8, 10)}, config_text=NO_SURPLUS_CONFIG)
    assert load_limiting_factor("ann", set=["GROUP_QUOTA_physics=12"]) == "own flag"
    assert load_limiting_factor("ann", set=["GROUP_QUOTA_physics=20"]) == "demand"
    assert load_limiting_factor("physics", demand={"physics": 8}, in_use={"physics": 0}) == "demand"


@pytest.mark.parametrize("name", ["ann", "physics"])
def test_explain_from_snapshots_uses_snapshot_at_requested_time(ingest_ads, name):
    usage_attributes = {"WeightedResourcesUsed": 4.0}
    first_dump = make_accountant_dump(T0, {ANN: usage_attributes | {"Ceiling": 4}, BOB: {}}, physics=(50, 4))
    ingest_ads(first_dump, config=SURPLUS_CONFIG)
    ingest_ads(make_accountant_dump(T0 + HOUR, {ANN: usage_attributes, BOB: {}}, physics=(50, 4)))
    assert load_limiting_factor(name, at=T0 + 60) == "ceiling"
    assert load_limiting_factor(name) == "matching"


def test_explain_from_jobs_derives_priority_and_reports_no_factor(ingest_ads):
    ingest_ads(make_job_ad(1, "physics.ann", seconds=DAY, cores=8), config=SURPLUS_CONFIG, pool_size=24)
    report = api.quotas(explain="ann")
    assert report.facts["submitters"][0]["real_priority"] == pytest.approx((0.5 + 8) / 2)
    assert report.facts["explanation"]["limited_by"] is None
    assert "no ceiling" not in " ".join(report.notes)


@pytest.mark.parametrize(
    ("name", "expected_hint"),
    [
        ("anne", "did you mean ann?"),
        ("physics.bbo@x", f"did you mean {BOB}"),
        ("biolgy", "mean biology"),
        ("", "takes"),
    ],
)
def test_explain_unknown_name_suggests_closest_match(ingest_pool_state, run_cli, name, expected_hint):
    ingest_pool_state({ANN: (1, 1), BOB: (1, 1)})
    result = run_cli("quotas", "--explain", name)
    assert result.code == 2
    assert result.out == ""
    assert expected_hint in result.err


def test_submitter_samples_older_than_a_week_are_downsampled_to_hourly(ingest_ads, switch_database):
    ingest_ads(config=SURPLUS_CONFIG)
    submitters = [Submitter(ANN, requested=3.0), Submitter(BOB, requested=0.0)]
    with open_writer(None) as connection:
        negotiator = register_negotiator(connection, "")
        for timestamp in (T0, T0 + 300, T0 + HOUR, T0 + 7 * DAY, T0 + 7 * DAY + 300, T0 + 7 * DAY + HOUR):
            save_submitter_sample(negotiator, timestamp, submitters)
        assert load_submitter_sample(negotiator, T0 + 400) == (T0, [Submitter(ANN, requested=3.0)])
        assert load_submitter_sample(negotiator, T0 + 7 * DAY + 400)[0] == T0 + 7 * DAY + 300
        assert load_submitter_sample(negotiator, T0 + 3 * HOUR) is None


@pytest.mark.parametrize("direction", [1, -1], ids=["snapshots first", "demand first"])
def test_starvation_excludes_demand_above_ceiling(ingest_ads, switch_database, direction):
    ingest_ads(make_job_ad(1, "physics.ann", seconds=4 * DAY), config=NO_SURPLUS_CONFIG, pool_size=24)
    dumps = [
        make_accountant_dump(T0, {ANN: {"Ceiling": 3}}),
        make_accountant_dump(T0 + 2 * DAY + 2 * HOUR, {ANN: {"Ceiling": -1}}),
    ]
    dumps += [
        make_submitter_ad(ANN, timestamp, 50, running_count) + make_submitter_ad(BOB, timestamp, 1, 0)
        for timestamp, running_count in ((T0 + DAY, 1), (T0 + 2 * DAY, 4), (T0 + 2 * DAY + 4 * HOUR, 1))
    ]
    for dump in dumps[::direction]:
        ingest_ads(dump)
    assert load_physics_starved_hours() == (2 + 1) + (0 + 1) + (8 - 1)
    assert map_column_by_key(api.quotas(at=T0 + DAY).rows, "group", "requested")["physics"] == 52


@pytest.mark.parametrize(
    ("peer_attributes", "expected_hours"), [({}, 3 - 1), ({BOB: {"Ceiling": 2}}, 5 - 1), ({BOB: {}}, 8 - 1)]
)
def test_starvation_from_snapshot_excludes_only_demand_above_all_ceilings(ingest_ads, peer_attributes, expected_hours):
    ingest_ads(make_job_ad(1, "physics.ann", seconds=DAY), config=NO_SURPLUS_CONFIG, pool_size=24)
    attributes_by_submitter = {ANN: {"Ceiling": 3, "WeightedResourcesUsed": 1.0}} | peer_attributes
    ingest_ads(make_accountant_dump(T0, attributes_by_submitter, physics=(50, 1)))
    assert load_physics_starved_hours() == expected_hours
    assert map_column_by_key(api.quotas(at=T0).rows, "group", "requested")["physics"] == 50


def test_starvation_applies_ceiling_from_partial_dump(ingest_ads):
    ingest_ads(make_job_ad(1, "physics.ann", seconds=DAY), config=NO_SURPLUS_CONFIG, pool_size=24)
    ad = {"Name": f'"{ANN}"', "MyType": '"Accounting"', "IsAccountingGroup": "false", "Priority": 500.0}
    ingest_ads(make_submitter_ad(ANN, T0, 50, 1))
    ingest_ads(make_submitter_ad(ANN, T0 + 2 * HOUR, 50, 1))
    ingest_ads(format_long_ad(ad | {"PriorityFactor": 1000.0, "Ceiling": 3, "LastUpdate": T0 + HOUR}))
    assert load_physics_starved_hours() == (8 - 1) + (3 - 1)
