"""The demo's accountant: the hourly output of `condor_userprio -l -allusers`."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from tests.support.ad_builders import format_long_ad
from tests.support.demo.scenario import (
    CORES_PER_JOB,
    CRON_START_TIME,
    CURRENT_TIME,
    GROUPS_WITHOUT_SURPLUS,
    POOL_SIZE,
    QUOTA_FRACTIONS,
    START_TIME,
    SUBTREE_QUOTAS,
    WORKLOADS_BY_GROUP,
)
from tests.support.simulation.ground_truth import DOMAIN, ROOT_GROUP
from tests.support.simulation.settings import DAY, HOUR

_PRIORITY_HALF_LIFE_SECONDS = DAY
_PRIORITY_FACTOR = 1000.0
_MIN_REAL_PRIORITY = 0.5
_GROUPS = (ROOT_GROUP, *SUBTREE_QUOTAS)
_GROUPS_BY_SUBMITTER = frozendict(
    {f"{group}.{owner}@{DOMAIN}": group for group, workload in WORKLOADS_BY_GROUP.items() for owner in workload.owners}
)


@dataclass
class _UsageCounters:
    """The accountant's counters for one group or submitter."""

    real_priority: float = _MIN_REAL_PRIORITY
    slot_seconds: int = 0
    first_usage_time: int = 0
    last_usage_time: int = 0
    weight_in_use: int = 0

    def charge_runs(self, runs, start, end):
        """Advance the counters from `start` to `end`, given the `runs` that overlap that period."""
        added_slot_seconds = sum(run.compute_overlap_seconds(start, end) * run.weight for run in runs)
        decay_factor = 0.5 ** ((end - start) / _PRIORITY_HALF_LIFE_SECONDS)
        priority = decay_factor * self.real_priority + (1 - decay_factor) * added_slot_seconds / (end - start)
        self.real_priority = max(_MIN_REAL_PRIORITY, priority)
        self.slot_seconds += added_slot_seconds
        self.weight_in_use = sum(run.weight for run in runs if run.end > end)
        if runs:
            self.first_usage_time = self.first_usage_time or min(run.start for run in runs)
            self.last_usage_time = min(end, max(run.end for run in runs))

    def build_attributes(self):
        """Return the counters under HTCondor's attribute names."""
        return {
            "AccumulatedUsage": self.slot_seconds / CORES_PER_JOB,
            "BeginUsageTime": self.first_usage_time,
            "LastUsageTime": self.last_usage_time,
            "Priority": round(self.real_priority * _PRIORITY_FACTOR, 2),
            "ResourcesUsed": self.weight_in_use // CORES_PER_JOB,
            "WeightedAccumulatedUsage": float(self.slot_seconds),
            "WeightedResourcesUsed": float(self.weight_in_use),
        }


def iter_accountant_dumps(jobs):
    """Yield the text of one dump for each hour from `CRON_START_TIME` on."""
    counters_by_name = {name: _UsageCounters() for name in [*_GROUPS, *_GROUPS_BY_SUBMITTER]}
    runs_by_hour = _index_runs_by_hour(jobs)
    for hour_end in range(START_TIME + HOUR, CURRENT_TIME + 1, HOUR):
        for name, counters in counters_by_name.items():
            counters.charge_runs(runs_by_hour[name, hour_end], hour_end - HOUR, hour_end)
        if hour_end >= CRON_START_TIME:
            yield _format_dump(hour_end, counters_by_name, _compute_requested_cores(jobs, hour_end))


def _index_runs_by_hour(jobs):
    """Return {(group or submitter, end of an hour): runs}. A group is not charged for its subgroups."""
    runs_by_hour = defaultdict(list)
    for run in (run for job in jobs for run in job.runs):
        for hour_end in range(run.start + -run.start % HOUR, run.end + HOUR, HOUR):
            runs_by_hour[run.group, hour_end].append(run)
            runs_by_hour[run.submitter, hour_end].append(run)
    return runs_by_hour


def _compute_requested_cores(jobs, timestamp):
    """Return the cores of each group's idle and running jobs at `timestamp`."""
    requested_cores = Counter()
    for job in jobs:
        if job.submit_time <= timestamp < job.end_time:
            requested_cores[job.account.group] += job.requested_cores
    return requested_cores


def _format_dump(timestamp, counters_by_name, requested_cores):
    """Return one ad in which each record's attribute names end in the record's number."""
    records = [_build_group_record(group, counters_by_name[group], requested_cores[group]) for group in _GROUPS]
    records += [_build_submitter_record(submitter, counters_by_name[submitter]) for submitter in _GROUPS_BY_SUBMITTER]
    ad = {
        f"{attribute}{record_number}": value
        for record_number, record in enumerate(records, 1)
        for attribute, value in record.items()
    }
    return format_long_ad(ad | {"LastUpdate": timestamp, "NumSubmittors": len(records)}) + "\n"


def _build_group_record(group, counters, requested_cores):
    effective_quota = SUBTREE_QUOTAS[group] if group in WORKLOADS_BY_GROUP else 0
    return counters.build_attributes() | {
        "AccountingGroup": f'"{group.rpartition(".")[0] or ROOT_GROUP}"',
        "ConfigQuota": QUOTA_FRACTIONS.get(group, 0.0),
        "EffectiveQuota": float(effective_quota),
        "IsAccountingGroup": "true",
        "Name": f'"{group}"',
        "PriorityFactor": 0.0,
        "Requested": float(requested_cores),
        "SubtreeQuota": float(SUBTREE_QUOTAS.get(group, POOL_SIZE)),
        "SurplusPolicy": '"no"' if group in GROUPS_WITHOUT_SURPLUS else '"byquota"',
    }


def _build_submitter_record(submitter, counters):
    return counters.build_attributes() | {
        "AccountingGroup": f'"{_GROUPS_BY_SUBMITTER[submitter]}"',
        "IsAccountingGroup": "false",
        "Name": f'"{submitter}"',
        "PriorityFactor": _PRIORITY_FACTOR,
    }
