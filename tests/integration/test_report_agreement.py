"""All reports of a simulated pool agree on hours and cost, under a random site file, configuration and ingest order.

`USERPRIO_TEST_SEEDS=100:200` runs other seeds.
"""

import contextlib
import itertools
import os
import sqlite3
from collections import Counter
from datetime import date, datetime, time, timedelta
from random import Random
from zoneinfo import ZoneInfo

import pytest

from tests.support.simulation import DAY, HOUR, simulate_pool
from tests.support.simulation.ground_truth import ROOT_GROUP, list_group_and_ancestors
from tests.support.simulation.pool import RUN_TOLERANCE_SECONDS
from tests.support.simulation.site import format_group_config
from userprio import api

SEEDS = range(*map(int, os.environ.get("USERPRIO_TEST_SEEDS", "0:9").split(":")))
# Each zone with a day shortly before its next change of UTC offset, or else before the end of a month.
FIRST_DAY_BY_ZONE = frozendict(
    {
        "UTC": date(2026, 1, 29),
        "Asia/Kathmandu": date(2026, 6, 28),
        "America/St_Johns": date(2026, 3, 6),
        "Europe/Berlin": date(2026, 10, 23),
        "Australia/Lord_Howe": date(2026, 4, 3),
        "America/Havana": date(2026, 3, 6),  # The change skips midnight.
    }
)
DAY_COUNT = 5
RENAME_CHOICES = ({}, {"astro": "space"}, {"chemistry": "biology"})
# The `from` group and the owner of each possible correction.
CORRECTION_SUBJECTS = (
    ("physics", "user07"),
    ("physics.cms", "user03"),
    ("astro", "user01"),
    ("physics.atlas", None),
    (ROOT_GROUP, "user09"),
)
PRICE_KEYS = ("slot_hour", "core_hour", "gpu_hour", "gb_hour")
METRIC_KEYS = ("slot_hours", "core_hours", "gpu_hours", "cost")


def approx(expected):
    """Allow for floating-point error, and for the rounding of each split of a run to a millisecond."""
    return pytest.approx(expected, rel=1e-9, abs=1e-6)


def format_toml_table(table_name, values):
    """Return a `[[table_name]]` entry with those of `values` that are not None."""
    lines = [f"{key} = {f'"{value}"' if isinstance(value, str) else value}" for key, value in values.items() if value]
    return "\n".join([f"[[{table_name}]]", *lines, ""])


class Scenario:
    """A simulated pool with a random site file and configuration history. It shares no code with userprio."""

    def __init__(self, seed):
        rng = self.rng = Random(seed)
        self.zone_name = list(FIRST_DAY_BY_ZONE)[seed % len(FIRST_DAY_BY_ZONE)]
        self.days = [FIRST_DAY_BY_ZONE[self.zone_name] + timedelta(index) for index in range(DAY_COUNT + 1)]
        start_time = self.to_timestamp(self.days[0]) + rng.randrange(DAY // 2)
        self.pool = simulate_pool(
            seed, start_time=start_time, days=DAY_COUNT - 1, jobs_per_day=40, median_run_hours=4, records_per_file=12
        )
        self.has_lost_files = seed % 3 == 2
        self.renames = rng.choice(RENAME_CHOICES)
        self.corrections = [
            self._generate_correction(*subject) for subject in rng.sample(CORRECTION_SUBJECTS, rng.randint(0, 4))
        ]
        self.rates = list(self._generate_rates())
        self.config_change_time = start_time + rng.randrange(DAY, 3 * DAY)
        self.configs = [self._generate_config(is_latest) for is_latest in (False, True)]

    def to_timestamp(self, day):
        """Return the start of `day` in the site's zone."""
        return int(datetime.combine(day, time(), ZoneInfo(self.zone_name)).timestamp())

    def _generate_correction(self, source_group, owner):
        rng = self.rng
        since, until = sorted(rng.sample(self.days, 2))
        submitter = {"user03": "physics.cms.user03", "user07": "physics.cms.user07", "user01": "astro.user01"}
        user = owner and rng.choice([owner, submitter.get(owner, owner)]) + rng.choice(["", "@example.org"])
        return {
            "from": rng.choice([source_group, self.renames.get(source_group, source_group)]),
            "to": rng.choice(["biology", "chemistry"]),
            "user": user,
            "since": since,
            "until": rng.choice([until, None]),
        }, source_group

    def _generate_rates(self):
        rng = self.rng
        for since, until in itertools.pairwise([None, *sorted(rng.sample(self.days[1:], 2)), None]):
            if until is None or rng.random() < 0.8:
                prices = {key: round(rng.uniform(0.001, 0.1), 4) for key in rng.sample(PRICE_KEYS, rng.randint(1, 4))}
                yield {"since": since, "until": until, **prices}

    def _generate_config(self, is_latest):
        """Return the quotas by group, and whether the negotiator uses slot weights."""
        omitted_group = self.rng.choice([None, "physics.cms", "physics.atlas", "chemistry"])
        quotas = {group: quota for group, quota in self.pool.quotas.items() if group != omitted_group}
        if is_latest:
            quotas = {self.renames.get(group, group): quota for group, quota in quotas.items()}
        return quotas, self.rng.random() < 0.75

    def format_site_file(self, *extra_entries):
        """Return the site file, with `extra_entries` appended."""
        moves = [{"from": old_name, "to": new_name} for old_name, new_name in self.renames.items()]
        moves += [correction for correction, _ in self.corrections]
        entries = [format_toml_table("move", move) for move in moves]
        entries += [format_toml_table("rate", rate) for rate in self.rates]
        return "".join([f'timezone = "{self.zone_name}"\n', *entries, *extra_entries])

    def ingest(self, write_file):
        """Ingest the histories, the epochs, the configurations and the site file in random order."""
        pool, rng = self.pool, self.rng
        steps = []
        for schedd_name in pool.schedds:
            for log in (pool.get_history(schedd_name), pool.get_epoch_history(schedd_name)):
                paths = [
                    write_file(f"{schedd_name}/{file.get_name(pool.end)}", *(record.text for record in file.records))
                    for file in log.files
                    if not self.has_lost_files or rng.random() < 0.7
                ]
                rng.shuffle(paths)
                steps += [{"paths": batch} for batch in (paths[::2], paths[1::2]) if batch]
        config_steps = []
        for (quotas, uses_weights), timestamp in zip(self.configs, (pool.start, self.config_change_time), strict=True):
            config_text = f"{format_group_config(quotas)}NEGOTIATOR_USE_SLOT_WEIGHTS = {uses_weights}\n"
            config_path = write_file(f"{timestamp}.conf", config_text)
            config_steps.append({"config": config_path, "at": timestamp, "pool_size": pool.size})
        steps += config_steps
        rng.shuffle(steps)
        # The site file is valid once its groups are configured.
        first_valid_index = max(map(steps.index, config_steps)) + 1
        site_step = {"site": write_file("site.toml", self.format_site_file())}
        steps.insert(rng.randint(first_valid_index, len(steps)), site_step)
        for step in steps:
            # Only the groups of the stored jobs are known before the last step, so the site file may be refused.
            with contextlib.suppress(api.Incomplete) if step is site_step else contextlib.nullcontext():
                api.ingest(**step, tz=rng.choice(list(FIRST_DAY_BY_ZONE)))
        api.ingest(**site_step)

    def _is_effective(self, entry, timestamp):
        has_started = not entry["since"] or self.to_timestamp(entry["since"]) <= timestamp
        return has_started and (not entry["until"] or timestamp < self.to_timestamp(entry["until"]))

    def _resolve_group(self, run, timestamp):
        submitter_name = run.submitter.partition("@")[0]
        user_names = ("", submitter_name, submitter_name.rpartition(".")[2])
        *path_groups, _ = list_group_and_ancestors(run.group)
        quotas, _ = self.configs[timestamp >= self.config_change_time]
        group = self.renames.get(run.group) or next((group for group in path_groups if group in quotas), ROOT_GROUP)
        # An edit can put a job into any group. A correction for its user then precedes one for all users.
        for correction, source_group in sorted(self.corrections, key=lambda pair: not pair[0]["user"]):
            has_source_group = source_group in (*path_groups, group)
            has_user = (correction["user"] or "").partition("@")[0] in user_names
            if has_source_group and has_user and self._is_effective(correction, timestamp):
                return self.renames.get(correction["to"], correction["to"])
        return group

    def compute_true_totals(self, start, end):
        """Return the true totals from `start` to `end` and their tolerances, by top-level group and metric."""
        totals, tolerances = Counter(), Counter()
        change_times = [self.config_change_time, *map(self.to_timestamp, self.days)]
        boundaries = sorted({start, end, *(timestamp for timestamp in change_times if start < timestamp < end)})
        for segment_start, segment_end in itertools.pairwise(boundaries):
            rate = next((rate for rate in self.rates if self._is_effective(rate, segment_start)), {})
            _, uses_weights = self.configs[segment_start >= self.config_change_time]
            for run in self.pool.find_runs(segment_start, segment_end):
                quantities = (run.weight if uses_weights else 1, run.cores, run.gpus, run.memory_mb / 1024)
                price = sum(rate.get(key, 0) * quantity for key, quantity in zip(PRICE_KEYS, quantities, strict=True))
                group = self._resolve_group(run, segment_start).partition(".")[0]
                for metric_key, quantity in zip(METRIC_KEYS, (*quantities[:3], price), strict=True):
                    totals[group, metric_key] += (
                        quantity * run.compute_overlap_seconds(segment_start, segment_end) / HOUR
                    )
                    tolerances[group, metric_key] += quantity * RUN_TOLERANCE_SECONDS / HOUR
        return totals, tolerances


def sum_rows(rows, metric_keys, get_key=lambda row: row["group"]):
    """Return the nonzero sums of `metric_keys` in `rows`, by the key of each row and the metric."""
    totals = Counter()
    for row, metric_key in itertools.product(rows, metric_keys):
        totals[get_key(row), metric_key] += row[metric_key] or 0
    return dict(+totals)


def get_total(values):
    """Return the slot hours and the cost in `values`, with 0 for an unknown cost."""
    return values["slot_hours"], values["cost"] or 0


def assert_period_reports_agree(scenario, options):
    """Compare `jobs`, `report` and the statements with `usage`, and `usage` with the ground truth."""
    usage = api.usage(**options)
    subtree_total_by_group = {row["group"]: (row["subtree_slot_hours"], row["subtree_cost"] or 0) for row in usage.rows}
    daily_rows = api.usage(**options, every="day").rows
    assert sum_rows(daily_rows, METRIC_KEYS) == approx(sum_rows(usage.rows, METRIC_KEYS))

    selected_group = scenario.rng.choice([row["group"] for row in usage.rows[1:]])
    for group, has_runs in ((None, False), (selected_group, False), (selected_group, True)):
        jobs = api.jobs(**options, group=group, runs=has_runs)
        row_sums = tuple(sum(row[key] or 0 for row in jobs.rows) for key in ("slot_hours", "cost"))
        assert row_sums == approx(subtree_total_by_group[group or ROOT_GROUP]), group
        assert get_total(jobs.facts["total"]) == approx(row_sums), group

    report_rows = api.report(**options, every=scenario.rng.choice([None, "day"])).rows
    report_hours = sum_rows([row for row in report_rows if row.get("scope") != "own"], ["used_hours"])
    assert report_hours == approx(
        {(group, "used_hours"): hours for group, (hours, _) in subtree_total_by_group.items() if hours}
    )

    assert get_total(api.page(**options).total.figures) == approx(subtree_total_by_group[ROOT_GROUP])
    statements = api.statements(**options)
    assert statements.keys() >= {group for group, (hours, _) in subtree_total_by_group.items() if hours} - {ROOT_GROUP}
    for group, statement in statements.items():
        expected_hours, expected_cost = subtree_total_by_group.get(group, (0, 0))
        assert get_total(statement.total.figures) == approx((expected_hours, expected_cost)), group
        assert sum(row.figures["cost"] or 0 for row in statement.user_rows) == approx(expected_cost), group
        assert sum(sum(layer.slot_hours) for layer in statement.series.layers) == approx(expected_hours), group

    if not scenario.has_lost_files:
        start, end = (int(usage.facts[key].timestamp()) for key in ("start", "end"))
        true_totals, tolerances = scenario.compute_true_totals(start, end)
        actual_totals = sum_rows(usage.rows, METRIC_KEYS, lambda row: row["group"].partition(".")[0])
        for key in {*true_totals, *actual_totals}:
            assert actual_totals.get(key, 0) == pytest.approx(true_totals[key], abs=tolerances[key]), key


def assert_budget_agrees(scenario, write_file):
    """Compare the used amount of an award for each group and unit with `usage`."""
    rng, since = scenario.rng, scenario.rng.choice(scenario.days[:2])
    end_time = scenario.to_timestamp(scenario.days[2]) + rng.randrange(3 * DAY)
    usage_rows = api.usage(since=scenario.to_timestamp(since), until=end_time).rows
    expected_amounts = {(row["group"], unit): row[f"subtree_{unit}"] or 0 for row in usage_rows for unit in METRIC_KEYS}
    awards = [
        format_toml_table("award", {"group": group, "since": since, unit: 50}) for group, unit in expected_amounts
    ]
    site_path = write_file("awards.toml", scenario.format_site_file(*awards))
    budget_rows = api.budget(site=site_path, at=end_time, tz=rng.choice(list(FIRST_DAY_BY_ZONE))).rows
    assert {(row["group"], row["unit"]): row["used"] or 0 for row in budget_rows} == approx(expected_amounts)


def assert_daily_usage_view_agrees():
    """Compare the view `daily_usage` with `usage --every day`, whose default zone is the site's."""
    with contextlib.closing(sqlite3.connect(os.environ["USERPRIO_DB"])) as connection:
        connection.row_factory = sqlite3.Row
        view_rows = connection.execute("SELECT * FROM daily_usage").fetchall()
    usage_rows, metric_keys = api.usage(by=["group", "submitter"], every="day").rows, ("jobs", *METRIC_KEYS)
    view_totals = sum_rows(view_rows, metric_keys, lambda row: (row["day"], row["group"], row["submitter"]))
    assert view_totals == approx(
        sum_rows(usage_rows, metric_keys, lambda row: (str(row["start"].date()), row["group"], row["submitter"]))
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_hours_and_cost_in_random_scenario_agree_in_all_reports(write_file, set_time_zone, seed):
    scenario = Scenario(seed)
    rng, pool, zone_names = scenario.rng, scenario.pool, list(FIRST_DAY_BY_ZONE)
    scenario.ingest(write_file)
    set_time_zone(rng.choice(zone_names))

    assert_daily_usage_view_agrees()
    assert_budget_agrees(scenario, write_file)
    since = pool.start + rng.randrange(-DAY, 2 * DAY)
    for period_options in (
        {},
        {"since": since, "until": pool.start + 2 * DAY + rng.randrange(3 * DAY)},
        {"period": str(rng.choice(scenario.days[1:4]))[: rng.choice([7, 10])]},  # A month or a day.
    ):
        assert_period_reports_agree(scenario, period_options | {"tz": rng.choice([None, *zone_names])})
