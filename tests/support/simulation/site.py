"""The simulated site: its groups and quotas, its schedds with their restarts, and the jobs that its users submit."""

from tests.support.simulation.ground_truth import ROOT_GROUP, Account, Job, Restart, Schedd
from tests.support.simulation.settings import DAY, HOUR

CHECKPOINT_INTERVAL_SECONDS = HOUR
PROJECTS = ("calibration", "survey", "teaching")
_QUOTA_FRACTIONS = frozendict(
    {
        "astro": 0.1,
        "biology": 0.2,
        "chemistry": 0.1,
        "physics": 0.5,
        "physics.atlas": 0.15,
        "physics.cms": 0.25,
    }
)
_OWNERS_BY_GROUP = frozendict(
    {
        "astro": ("user01",),
        "biology": ("user02", "user03"),
        "chemistry": ("user04",),
        "physics": ("user05",),
        "physics.atlas": ("user06",),
        "physics.cms": ("user03", "user07", "user08"),
        ROOT_GROUP: ("user09", "user10"),
    }
)


def compute_pool_size(settings):
    """Return the pool's total slot weight, which is at least that of the largest slot."""
    # A job uses about 9 slot hours for each hour of the median run.
    mean_weight_in_use = settings.jobs_per_day * settings.median_run_hours * 9 / 24
    max_slot_weight = 16 + 2 * settings.gpu_weight
    return max(settings.pool_size or round(mean_weight_in_use * 1.5), max_slot_weight)


def compute_quotas(total_weight):
    """Return the static quota of each group's subtree in a pool of size `total_weight`."""
    return {group: int(fraction * total_weight) for group, fraction in _QUOTA_FRACTIONS.items()}


def format_group_config(quotas):
    """Return the negotiator configuration that sets `quotas`."""
    lines = [
        f"GROUP_NAMES = {', '.join(quotas)}",
        "GROUP_ACCEPT_SURPLUS = true",
        *(f"GROUP_QUOTA_{group} = {quota}" for group, quota in quotas.items()),
    ]
    return "\n".join(lines) + "\n"


def list_schedd_groups(schedd_name, settings):
    """Return the groups that submit at `schedd_name`. astro uses only the first schedd, and chemistry only the last."""
    exclusive_schedds = {"astro": _format_schedd_name(1), "chemistry": _format_schedd_name(settings.schedd_count)}
    return [group for group in _OWNERS_BY_GROUP if exclusive_schedds.get(group, schedd_name) == schedd_name]


def generate_schedds(rng, settings):
    """Return the schedds, each with random restarts."""
    return [
        Schedd(_format_schedd_name(index + 1), _generate_restarts(rng, settings))
        for index in range(settings.schedd_count)
    ]


def generate_jobs(rng, settings, schedd):
    """Yield the idle jobs of `schedd`, in clusters that arrive as a Poisson process."""
    groups = list_schedd_groups(schedd.name, settings)
    owner_group_pairs = [(owner, group) for group in groups for owner in _OWNERS_BY_GROUP[group]]
    mean_proc_count = (1 + settings.max_procs_per_cluster) / 2
    clusters_per_second = settings.jobs_per_day / settings.schedd_count / mean_proc_count / DAY
    cluster_id, arrival_time = settings.first_cluster_id, settings.start_time
    end_time = settings.start_time + settings.submission_seconds
    while (arrival_time := arrival_time + rng.expovariate(clusters_per_second)) < end_time:
        account = Account(*rng.choice(owner_group_pairs), rng.choice(PROJECTS))
        requested_cores = rng.choice([1, 1, 1, 2, 4, 8])
        requested_gpus = rng.choices([0, 1, 2], weights=[90, 7, 3])[0]
        requested_memory_mb = requested_cores * rng.choice([1000, 2048, 3500])
        for proc_id in range(rng.randint(1, settings.max_procs_per_cluster)):
            yield Job.from_submission(
                schedd=schedd.name,
                cluster_id=cluster_id,
                proc_id=proc_id,
                submit_time=schedd.get_next_up_time(round(arrival_time)),
                account=account,
                requested_cores=requested_cores,
                requested_gpus=requested_gpus,
                requested_memory_mb=requested_memory_mb,
            )
        cluster_id += 1


def _format_schedd_name(schedd_number):
    return f"ap{schedd_number}.example.org"


def _generate_restarts(rng, settings):
    """Return one restart in each of several equal subperiods, so that no two overlap."""
    restarts = []
    up_time = settings.start_time
    for subperiod_index in range(settings.restart_count):
        subperiod_seconds = settings.submission_seconds / settings.restart_count
        down_time = settings.start_time + round((subperiod_index + rng.uniform(0.1, 0.8)) * subperiod_seconds)
        checkpoint_time = down_time - (down_time - up_time) % CHECKPOINT_INTERVAL_SECONDS
        # Jobs reconnect only within their lease of 40 minutes.
        up_time = down_time + min(rng.randint(11, 1900), round(subperiod_seconds / 10))
        is_graceful = rng.random() < settings.graceful_share
        has_duplicate_write = not is_graceful and rng.random() < settings.duplicate_share
        restarts.append(Restart(down_time, up_time, is_graceful, checkpoint_time, has_duplicate_write))
    return restarts
