"""Prints the wait error of `replay` on the recordings in fixtures/replay, for the table in the manual.

Run it as `python -m tests.tools.replay_accuracy`.
"""

import os
import tempfile

from tests.support.replay_recordings import RECORDINGS_DIRECTORY, compute_wait_error, ingest_recording
from userprio import api

# The recording to replay, the recording to predict, and the `api.replay` options that describe their difference.
PREDICTIONS = [
    ("single-baseline", "single-repeat", {}),
    ("single-baseline", "single-shift", {"config": RECORDINGS_DIRECTORY / "single-shift/groups.conf"}),
    ("mixed-baseline", "mixed-repeat", {}),
    ("mixed-baseline", "mixed-shift", {"config": RECORDINGS_DIRECTORY / "mixed-shift/groups.conf"}),
    ("campus-baseline", "campus-regroup", {"config": RECORDINGS_DIRECTORY / "campus-regroup/groups.conf"}),
    (
        "campus-baseline",
        "campus-static",
        {"config": RECORDINGS_DIRECTORY / "campus-static/groups.conf", "pool_size": 40},
    ),
    (
        "campus-baseline",
        "campus-static-repeat",
        {"config": RECORDINGS_DIRECTORY / "campus-static/groups.conf", "pool_size": 40},
    ),
    ("campus-limits", "campus-limits", {}),
]


def print_wait_errors(database_directory):
    """Print the error of each prediction, and of replays that start in the middle of a recording."""
    for source_name, target_name, options in PREDICTIONS:
        os.environ["USERPRIO_DB"] = f"{database_directory}/{source_name}.db"
        ingest_recording(source_name)
        wait_key = "proposed_wait_hours" if options else "replayed_wait_hours"
        wait_error = compute_wait_error(target_name, api.replay(**options).rows, wait_key)
        print(f"{target_name} from {source_name}: {wait_error:.1%}")
    os.environ["USERPRIO_DB"] = f"{database_directory}/campus-baseline.db"
    start_time = api.replay().facts["start"].timestamp()
    for offset_minutes in range(7):
        wait_error = api.replay(since=start_time + 60 * offset_minutes).facts["wait_error"]
        print(f"campus-baseline from minute {offset_minutes}: {wait_error:.1%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        print_wait_errors(temporary_directory)
