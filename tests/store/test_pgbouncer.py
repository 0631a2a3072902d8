"""PostgreSQL deployments: pgbouncer's transaction pooling, repeatable-read isolation, and the index key size limit."""

import os
import random
import shutil
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import pytest
lazy import psycopg

from tests.support.ad_builders import HOUR, T0, format_long_ad, make_accountant_dump, make_job_ad
from tests.support.real_pool import find_free_port, wait_until
from userprio import api
from userprio.core.errors import Error
from userprio.store.database import open_writer

PGBOUNCER_CONFIG_TEMPLATE = """[databases]
* = host={server_url.hostname} port={server_url.port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {listen_port}
unix_socket_dir =
auth_type = trust
auth_file = {config_directory}/users
pool_mode = transaction
default_pool_size = 6
server_round_robin = 1
"""
STARTUP_TIMEOUT_SECONDS = 20


def is_port_listening(port):
    """Return whether `port` on the loopback interface accepts a connection."""
    with socket.socket() as client_socket:
        return client_socket.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def pgbouncer_url(create_postgresql_database):
    """The URL of an empty database behind pgbouncer in transaction pooling mode."""
    executable_path = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    if not executable_path:
        pytest.skip("pgbouncer is not in PATH or /usr/sbin")
    server_url = urlsplit(create_postgresql_database())
    listen_port = find_free_port()
    with tempfile.TemporaryDirectory() as config_directory:
        # pgbouncer does not run as root, so the user `nobody` must be able to read its configuration.
        os.chmod(config_directory, 0o755)
        user_arguments = ["-u", "nobody"] if os.geteuid() == 0 else []
        Path(config_directory, "users").write_text(f'"{server_url.username}" ""\n')
        config_path = Path(config_directory, "pgbouncer.ini")
        config_path.write_text(
            PGBOUNCER_CONFIG_TEMPLATE.format(
                server_url=server_url, listen_port=listen_port, config_directory=config_directory
            )
        )
        with subprocess.Popen([executable_path, "-q", *user_arguments, config_path]) as process:
            try:
                wait_until(lambda: is_port_listening(listen_port), STARTUP_TIMEOUT_SECONDS)
                yield f"postgresql://{server_url.username}@127.0.0.1:{listen_port}{server_url.path}"
            finally:
                process.kill()


@pytest.fixture
def repeatable_read_url(create_postgresql_database):
    """The URL of an empty database whose default isolation level is repeatable read."""
    database_url = create_postgresql_database()
    database_name = urlsplit(database_url).path.removeprefix("/")
    with psycopg.connect(database_url, autocommit=True) as connection:
        connection.execute(f"ALTER DATABASE {database_name} SET default_transaction_isolation = 'repeatable read'")
    return database_url


@pytest.mark.parametrize("fixture_name", ["pgbouncer_url", "repeatable_read_url"])
def test_writer_lock_with_pooling_or_repeatable_read_serializes_writers(fixture_name, request, write_file):
    database_url = request.getfixturevalue(fixture_name)

    def write_job_file(writer_index, file_index):
        job_ad = make_job_ad(10 * writer_index + file_index + 1, f"g{writer_index}.u{file_index}", banner=False)
        return write_file(f"{writer_index}/{file_index}.ads", job_ad)

    def ingest_files(paths):
        return sum(api.ingest(path, db=database_url).jobs for path in paths)

    paths_by_writer = [
        [write_job_file(writer_index, file_index) for file_index in range(8)] for writer_index in range(3)
    ]
    with ThreadPoolExecutor(3) as executor:
        new_job_counts = list(executor.map(ingest_files, paths_by_writer))
    assert new_job_counts == [8, 8, 8]
    assert api.usage(db=database_url).facts["total"]["slot_hours"] == 24

    with open_writer(database_url) as connection:
        connection.commit()  # The lock must outlast the transaction.
        with pytest.raises(Error, match="waiting for the writer lock"):
            api.ingest(paths_by_writer[0], db=database_url, wait=0.2)
    assert api.ingest(paths_by_writer[0], db=database_url, wait=5).jobs == 0


def test_submitter_names_with_common_4000_character_prefix_remain_distinct(switch_database, ingest_ads):
    name_prefix = "a." + "".join(random.Random(1).choices("abcdefghijklmnopqrstuvwxyz0123456789äßж字", k=4000))
    first_submitter, second_submitter = f"{name_prefix}1@x", f"{name_prefix}2@x"
    accounting_attributes = {
        "Name": f'"{first_submitter}"',
        "MyType": '"Accounting"',
        "UpdateSequenceNumber": 1,
        "LastUpdate": T0 + 2 * HOUR,
        "Priority": 500.0,
        "BeginUsageTime": 1,
        "WeightedAccumulatedUsage": 4.0 * HOUR,
    }
    ingest_ads(make_job_ad(1, name_prefix))
    ingest_ads(make_accountant_dump(T0, {first_submitter: (1, 1), second_submitter: (5, 1)}))
    ingest_ads(make_accountant_dump(T0 + HOUR, {first_submitter: (3, 1), second_submitter: (9, 1)}))
    ingest_ads(format_long_ad(accounting_attributes))

    assert api.usage().facts["total"]["slot_hours"] == 1
    assert sorted(row["slot_hours"] for row in api.usage(source="accountant", by="submitter").rows) == [3, 4]
    assert [row["Name"] for row in api.table(source="accountant").rows][2:] == [first_submitter, second_submitter]
