"""Add a year of demand samples to a database, one every 5 minutes, as cron on a live pool would.

python -m tests.tools.benchmarks.add_demand_samples DATABASE CONFIG
"""

import argparse
import random

from tests.tools.benchmarks.inputs import END_TIME, YEAR_START_TIME
from userprio import api
from userprio.condor.config.loader import read_config_option
from userprio.core.accountant.snapshot import DemandSample
from userprio.store.database import DEFAULT_LOCK_TIMEOUT_SECONDS, open_writer
from userprio.store.negotiators import SampleOrigin, register_negotiator, save_demand_sample

_SAMPLE_INTERVAL_SECONDS = 300


def add_demand_samples(database_path, config_path):
    """Save samples for the groups of `config_path` in `database_path`. A quarter of the groups change in each."""
    rng = random.Random(5)
    group_names = read_config_option([config_path], None).tree.names
    requested_slots = [0.0] * len(group_names)
    with open_writer(database_path, DEFAULT_LOCK_TIMEOUT_SECONDS) as connection:
        negotiator = register_negotiator(connection, "")
        for timestamp in range(YEAR_START_TIME, END_TIME, _SAMPLE_INTERVAL_SECONDS):
            for group_index in rng.sample(range(len(group_names)), len(group_names) // 4):
                requested_slots[group_index] = float(rng.choice([0, rng.randrange(400)]))
            slots_in_use = [min(slot_count, 10.0 + index % 30) for index, slot_count in enumerate(requested_slots)]
            sample = DemandSample(timestamp, group_names, requested_slots, slots_in_use)
            save_demand_sample(negotiator, SampleOrigin.SUBMITTER_ADS, sample)
        connection.commit()
    api.ingest(db=database_path, config=config_path)  # The next ingest compacts the samples of completed days.


def main():
    """Add the samples to the database on the command line."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("database_path", metavar="DATABASE")
    parser.add_argument("config_path", metavar="CONFIG")
    options = parser.parse_args()
    add_demand_samples(options.database_path, options.config_path)


if __name__ == "__main__":
    main()
