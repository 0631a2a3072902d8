"""Time userprio against HTCondor's tools and other baselines, as entire processes, and print a Markdown table."""

import argparse
import itertools
import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

from tests.support.ad_builders import BUSY_POOL, REPOSITORY_ROOT
from tests.tools.benchmarks.inputs import (
    compute_cron_batch_size,
    ensure_accountant_dump,
    ensure_accountant_log,
    ensure_command_output,
    ensure_expression_history,
    ensure_group_config,
    ensure_gzip_copy,
    ensure_month_history,
    ensure_per_job_files,
    ensure_repeated_real_ads,
    ensure_rotated_history,
    ensure_site_file,
    ensure_synthetic_history,
    ensure_year_spool,
    iter_history_records,
)
from tests.tools.benchmarks.timing import (
    IMPORT_BASELINE,
    INTERPRETER_BASELINE,
    NO_POOL_ENVIRONMENT,
    TABLE_HEADER,
    Command,
    compare_commands,
    run_process,
)

_DEFAULT_YEAR_JOB_COUNT = 5_000_000
_HISTORY_PROJECTION = (
    "GlobalJobId Owner User AccountingGroup JobStatus JobUniverse NumShadowStarts QDate CompletionDate "
    "EnteredCurrentStatus JobStartDate JobCurrentStartDate LastRemoteWallClockTime RemoteWallClockTime "
    "CumulativeSlotTime CommittedSlotTime MachineAttrSlotWeight0 CpusProvisioned MemoryProvisioned RequestCpus "
    "RequestMemory RequestGPUs CumulativeRemoteUserCpu CumulativeRemoteSysCpu ProjectName"
)
_YEAR_PAGE_COMMAND_LINE = "report --period 2025 --format html"
_YEAR_COMMAND_LINES = frozendict(
    {
        "The table from jobs": "-all -allusers",
        "The table at a past time": "-all -at 2025-06-05T10:17",
        "A year's `usage` by group": "usage --period 2025",
        "The same in a half-hour zone": "usage --period 2025 --tz Asia/Kolkata",
        "A year `--by ProjectName`": "usage --period 2025 --by ProjectName",
        "The same with waits, as JSON": "usage --period 2025 --by ProjectName --format json",
        "A month with `--where`": 'usage --period 2025-09 --where ProjectName>"project20"',
        "A year `--every day`, CSV": "usage --period 2025 --every day --format csv",
        "The same as JSON": "usage --period 2025 --every day --format json",
        "The same as CSV in a half-hour zone": "usage --period 2025 --every day --format csv --tz Asia/Kolkata",
        "A year's wait percentiles by group": "usage --period 2025 --columns wait_median_hours,wait_p90_hours",
        "One job by its id": "jobs {cluster_id}.0",
        "A user's month of `jobs`": "jobs --period 2025-06 --user user0100",
        "A year's `report`": "report --period 2025",
        "A year's HTML page": _YEAR_PAGE_COMMAND_LINE,
        "`status`": "status",
    }
)


class BenchmarkSuite:
    """The benchmarks. Each `measure_*` method prints the table rows of one part."""

    def __init__(self, options):
        self._executable = options.userprio
        self._earlier_executable = options.earlier
        self._tools_directory = options.tools
        self._work_directory = options.work
        self._postgresql_url = options.postgresql
        self._job_count = options.jobs
        self._year_job_count = options.year_jobs
        self._round_count = options.rounds
        self._scratch_directory = options.work / "scratch"
        self._database_path = str(self._scratch_directory / "db")  # As a Path, it would be read into the page cache.

    def measure_ingest(self):
        """Time the ingest of history files into a new database."""
        work_directory, job_count = self._work_directory, self._job_count
        ingest_label = f"Ingest {job_count:,} jobs"
        sorted_directory = ensure_synthetic_history(work_directory, job_count)
        hashed_directory = ensure_synthetic_history(work_directory, job_count, "hashed", seed=4)
        history_path = sorted_directory / "history"
        single_file_command = self._build_ingest_command(ingest_label, history_path, sorted_directory)
        rotated_command = self._build_ingest_command(
            f"{ingest_label} in rotations of 20 MB", ensure_rotated_history(work_directory, job_count), sorted_directory
        )
        baselines = [
            self._build_history_baseline(history_path),
            *self._build_earlier_baselines(single_file_command, self._database_path),
        ]
        compare_commands([single_file_command, rotated_command], baselines, self._round_count)

        expression_path = ensure_expression_history(work_directory, job_count)
        for label, input_path, truth_directory in [
            (f"{ingest_label}, real ads repeated", ensure_repeated_real_ads(work_directory, job_count), None),
            (f"{ingest_label}, unsorted", hashed_directory / "history", hashed_directory),
            (f"{ingest_label}, a third with expressions", expression_path, sorted_directory),
            (f"Ingest {job_count:,} epochs", ensure_repeated_real_ads(work_directory, job_count, "epoch"), None),
        ]:
            command = self._build_ingest_command(label, input_path, truth_directory)
            compare_commands([command], [self._build_history_baseline(input_path)], self._round_count)

        small_file_command = self._build_ingest_command(
            "Ingest 188 jobs into a new database", BUSY_POOL / "history/history"
        )
        compare_commands([small_file_command], [IMPORT_BASELINE], 3 * self._round_count)

    def measure_formats(self):
        """Time the ingest of gzip, JSON and per-job files, and the ingest into PostgreSQL."""
        input_directory = ensure_synthetic_history(self._work_directory, self._job_count, seed=2)
        history_path = input_directory / "history"
        ingest_label = f"Ingest {self._job_count:,} jobs"
        paths_by_label = {
            f"{ingest_label}, gzip": ensure_gzip_copy(history_path),
            f"{ingest_label}, JSON": self._ensure_export(history_path, "json"),
            f"Ingest {self._job_count:,} per-job files": ensure_per_job_files(self._work_directory, self._job_count),
        }
        commands = [self._build_ingest_command(label, path, input_directory) for label, path in paths_by_label.items()]
        if url := self._postgresql_url:
            commands.append(
                self._build_command(
                    f"{ingest_label}, PostgreSQL",
                    ["ingest", "--db", url, history_path],
                    setup=partial(_clear_postgresql_database, url),
                    verify_result=partial(self._verify_totals, url, _read_true_totals(input_directory)),
                )
            )
        compare_commands(commands, [self._build_history_baseline(history_path)], self._round_count)
        if url:
            usage_command = self._build_command("`usage` on them, PostgreSQL", ["usage", "--db", url])
            compare_commands([usage_command], [IMPORT_BASELINE], 3 * self._round_count)

    def measure_xml(self):
        """Time the ingest of an XML export."""
        input_directory = ensure_synthetic_history(self._work_directory, self._job_count, seed=2)
        xml_path = self._ensure_export(input_directory / "history", "xml")
        command = self._build_ingest_command(f"Ingest {self._job_count:,} jobs, XML", xml_path, input_directory)
        baseline_arguments = [self._tools_directory / "condor_q", "-jobads:xml", xml_path, "-af", "GlobalJobId"]
        compare_commands([command], [Command("`condor_q -jobads:xml`", baseline_arguments)], 1)

    def measure_copy(self):
        """Time the ingest of another database, against the ingest of its history file."""
        input_directory = ensure_synthetic_history(self._work_directory, self._job_count)
        history_path, source_path = input_directory / "history", self._work_directory / "source.db"
        for stale_path in self._work_directory.glob("source.db*"):
            stale_path.unlink()
        run_process([self._executable, "ingest", "--db", source_path, history_path])
        copy_command = self._build_ingest_command(f"Copy {self._job_count:,} jobs", source_path, input_directory)
        commands = [copy_command, Command("The same copy again", copy_command.arguments)]
        baseline = self._build_ingest_command("ingesting their history", history_path)
        compare_commands(commands, [baseline], self._round_count)

    def measure_cron(self):
        """Time repeated ingests of a growing file beside 100 rotations. Each release has its own database."""
        input_directory = ensure_year_spool(self._work_directory, self._job_count)
        history_path = input_directory / "spool/history"
        new_records = iter_history_records(input_directory / "next")
        batch_size = compute_cron_batch_size(self._job_count)

        def append_records():
            with history_path.open("ab") as file:
                file.writelines(itertools.islice(new_records, batch_size))

        self._clear_scratch_directory()
        idle_command = self._build_command(
            "Cron, nothing new, 100 rotations", ["ingest", "--db", self._database_path, history_path]
        )
        earlier_baselines = self._build_earlier_baselines(idle_command, f"{self._database_path}-earlier")
        for command in [idle_command, *earlier_baselines]:
            run_process(command.arguments)
        baselines = [IMPORT_BASELINE, *earlier_baselines]
        compare_commands([idle_command], baselines, 5 * self._round_count)

        incremental_command = idle_command._replace(label=f"Cron, {batch_size} new jobs", setup=append_records)
        original_size = history_path.stat().st_size
        try:
            compare_commands([incremental_command], baselines, 5 * self._round_count)
        finally:
            os.truncate(history_path, original_size)

    def measure_job_listing(self):
        """Time `jobs` on all jobs, in each output format."""
        history_path = ensure_synthetic_history(self._work_directory, self._job_count) / "history"
        self._create_database(history_path)
        commands = [
            self._build_command(
                f"`jobs`, all {self._job_count:,} as {format_label}",
                ["jobs", "--db", self._database_path, "--format", output_format],
            )
            for output_format, format_label in [("table", "a table"), ("csv", "CSV"), ("json", "JSON")]
        ]
        compare_commands(commands, [self._build_history_baseline(history_path)], 1)

    def measure_replay(self):
        """Time `replay` on a pool that is a quarter full, and on one in which jobs queue all month."""
        job_count = self._job_count * 3 // 2
        for load_label, run_time_factor in [("a quarter full", 1), ("full", 4.6)]:
            input_directory = ensure_month_history(self._work_directory, job_count, run_time_factor)
            history_path = input_directory / "history"
            self._create_database(history_path, "--config", input_directory / "groups.conf", "--pool-size", 10_000)
            command = self._build_command(
                f"`replay` of {job_count:,} jobs, pool {load_label}",
                ["replay", "--db", self._database_path, "--set", "GROUP_QUOTA_DYNAMIC_group_00=0.2"],
                # No negotiator produced the synthetic waits, so `replay` correctly warns that its model does not fit.
                expected_exit_code=3,
            )
            compare_commands([command], [self._build_history_baseline(history_path)], 1)

    def measure_priority_table(self):
        """Time start-up, and the priority table from a dump, an accountant log and a stored snapshot."""
        work_directory = self._work_directory

        def compare_on_dump(label, submitter_count, flags, round_count=self._round_count):
            arguments = ["-inputfile", ensure_accountant_dump(work_directory, submitter_count), "-allusers", *flags]
            command = self._build_command(f"{label}, {submitter_count:,} submitters", arguments)
            baseline = Command("`condor_userprio`", [self._tools_directory / "condor_userprio", *arguments])
            compare_commands([command], [baseline], round_count)

        small_dump_path = ensure_accountant_dump(work_directory, 10)
        log_path = ensure_accountant_log(work_directory, 5000)
        startup_commands = [
            self._build_command("`--help`", ["--help"]),
            self._build_command("`-inputfile`, 10 submitters", ["-inputfile", small_dump_path]),
            self._build_command("`Accountantnew.log`, 5,000 submitters", ["-inputfile", log_path]),
        ]
        compare_commands(startup_commands, [INTERPRETER_BASELINE], 3 * self._round_count)
        compare_on_dump("`-inputfile`", 5000, ["-all"])
        compare_on_dump("`-inputfile`", 20_000, ["-all"], round_count=1)
        autoformat_flags = ["-af", "Name", "Priority / 2", "-constraint", "ResourcesUsed > 9"]
        compare_on_dump("`-af` with `-constraint`", 5000, autoformat_flags)

        self._create_database(ensure_accountant_dump(work_directory, 2000))
        snapshot_command = self._build_command(
            "The table from a snapshot, 2,000 submitters", ["-db", self._database_path, "-all"]
        )
        compare_commands([snapshot_command], [IMPORT_BASELINE], 3 * self._round_count)

    def measure_quotas(self):
        """Time `quotas --explain` and `check` on configurations of three sizes."""
        explain_options = ["--demand", "group_00=90000", "--explain", "group_00"]
        for group_count in (20, 2000, 20_000):
            config_options = ["--config", ensure_group_config(self._work_directory, group_count), "--pool-size", 50_000]
            groups_label = f"{group_count:,} groups"
            commands = [
                self._build_command(
                    f"`quotas --explain`, {groups_label}", ["quotas", *config_options, *explain_options]
                ),
                self._build_command(f"`check`, {groups_label}", ["check", *config_options]),
            ]
            compare_commands(commands, [IMPORT_BASELINE], self._round_count)

    def measure_year_reports(self):
        """Time the ingest of a year of jobs, and the reports on it."""
        job_count, database_path = self._year_job_count, self._database_path
        input_directory = ensure_year_spool(self._work_directory, job_count)
        config_path = input_directory / "groups.conf"
        self._clear_scratch_directory()
        input_arguments = [input_directory / "spool/history", "--config", config_path, "--pool-size", 5000]
        command = self._build_command(f"Ingest {job_count:,} jobs", ["ingest", "--db", database_path, *input_arguments])
        compare_commands([command], [IMPORT_BASELINE], 1)
        self._verify_totals(database_path, json.loads((input_directory / "truth.json").read_text()))
        print(f"| Their database: {os.path.getsize(database_path) / job_count:.0f} bytes a job | | | | | |")
        run_process([sys.executable, "-m", "tests.tools.benchmarks.add_demand_samples", database_path, config_path])

        def build_report_command(label, command_line, *options):
            return self._build_command(label, [*command_line.split(), *options, "--db", database_path])

        # Cluster ids start at 1,000. This one lies near the middle of the input at any job count.
        cluster_id = 1000 + 299_000 * job_count // _DEFAULT_YEAR_JOB_COUNT
        site_options = ["--site", ensure_site_file(self._work_directory, config_path)]
        source_code = f"from userprio import api; api.usage(db={database_path!r}, period='2025')"
        commands = [
            *(
                build_report_command(label, command_line.format(cluster_id=cluster_id))
                for label, command_line in _YEAR_COMMAND_LINES.items()
            ),
            build_report_command("The page with 200 awards", _YEAR_PAGE_COMMAND_LINE, *site_options),
            build_report_command("`budget`, 200 awards", "budget --at 2025-07-01", *site_options),
            Command("A year's `usage` from Python", [sys.executable, "-c", source_code]),
        ]
        compare_commands(commands, [IMPORT_BASELINE], self._round_count)
        statements_command = build_report_command(
            "A month's statements for 200 groups",
            "report --period 2025-06 --each-group --format html --output",
            self._scratch_directory,
        )
        compare_commands([statements_command], [IMPORT_BASELINE], 1)

    def _build_command(self, label, arguments, **command_fields):
        """Return a `Command` that runs the executable under test with `arguments`."""
        return Command(label, [self._executable, *arguments], **command_fields)

    def _build_ingest_command(self, label, input_path, truth_directory=None):
        """Return an ingest of `input_path` into a new database, verified against the totals in `truth_directory`."""
        arguments = ["ingest", "--db", self._database_path, input_path]
        command = self._build_command(label, arguments, setup=self._clear_scratch_directory)
        if truth_directory is None:
            return command
        expected_totals = _read_true_totals(truth_directory)
        return command._replace(verify_result=partial(self._verify_totals, self._database_path, expected_totals))

    def _build_history_baseline(self, history_path):
        arguments = ["-forwards", "-file", history_path, "-af", *_HISTORY_PROJECTION.split()]
        return Command("`condor_history`", [self._tools_directory / "condor_history", *arguments])

    def _build_earlier_baselines(self, command, database_path):
        """Return a list of `command` for the `--earlier` release on `database_path`, or [] without that option."""
        if not self._earlier_executable:
            return []
        arguments = [database_path if argument == self._database_path else argument for argument in command.arguments]
        return [Command("the earlier release", [self._earlier_executable, *arguments[1:]], command.setup)]

    def _ensure_export(self, history_path, export_format):
        """Return a file with the output of `condor_history` for `history_path` in `export_format`."""
        arguments = [self._tools_directory / "condor_history", "-file", history_path, f"-{export_format}"]
        export_path = self._work_directory / f"export-{self._job_count}.{export_format}"
        return ensure_command_output(export_path, arguments, {**os.environ, **NO_POOL_ENVIRONMENT})

    def _clear_scratch_directory(self):
        shutil.rmtree(self._scratch_directory, ignore_errors=True)
        self._scratch_directory.mkdir()

    def _create_database(self, *ingest_arguments):
        """Replace the scratch database with the result of an untimed ingest."""
        self._clear_scratch_directory()
        run_process([self._executable, "ingest", "--db", self._database_path, *ingest_arguments])

    def _verify_totals(self, database_location, expected_totals):
        """Exit unless the job count and slot time in `database_location` equal `expected_totals`."""
        arguments = [self._executable, "usage", "--db", database_location, "--format", "json"]
        totals = json.loads(subprocess.run(arguments, capture_output=True, check=True).stdout)["total"]
        slot_seconds = round(totals["slot_hours"] * 3600)
        if totals["jobs"] != expected_totals["jobs"] or slot_seconds != expected_totals["slot_time"]:
            sys.exit(f"the stored totals are {totals}; expected {expected_totals}")


_BENCHMARKS_BY_PART = frozendict(
    ingest=BenchmarkSuite.measure_ingest,
    formats=BenchmarkSuite.measure_formats,
    xml=BenchmarkSuite.measure_xml,
    copy=BenchmarkSuite.measure_copy,
    cron=BenchmarkSuite.measure_cron,
    listing=BenchmarkSuite.measure_job_listing,
    replay=BenchmarkSuite.measure_replay,
    table=BenchmarkSuite.measure_priority_table,
    quotas=BenchmarkSuite.measure_quotas,
    year=BenchmarkSuite.measure_year_reports,
)


def _read_true_totals(input_directory):
    """Return the totals that `make_history` wrote to `input_directory`."""
    return json.loads((input_directory / "truth.json").read_text())["totals"]


def _execute_sql(postgresql_url, statement):
    """Return psql's output for `statement`. Importing a driver would raise the peak memory of every timed process."""
    return subprocess.run(["psql", postgresql_url, "-qAtc", statement], capture_output=True, check=True).stdout


def _clear_postgresql_database(postgresql_url):
    _execute_sql(postgresql_url, "DROP SCHEMA public CASCADE; CREATE SCHEMA public")


def _has_tables(postgresql_url):
    return bool(_execute_sql(postgresql_url, "SELECT 1 FROM pg_tables WHERE schemaname = 'public'"))


def _parse_options():
    """Return the validated command-line options."""
    parser = argparse.ArgumentParser(description=__doc__)
    add_argument = parser.add_argument
    add_argument("parts", nargs="*", choices=list(_BENCHMARKS_BY_PART), help="benchmarks to run (default: all)")
    add_argument(
        "--userprio",
        type=lambda text: Path(text).absolute(),
        default=Path(sys.executable).with_name("userprio"),
        metavar="PATH",
        help="the executable under test (default: the one beside this Python). The year part also opens the database "
        "with this checkout's code, for its demand samples and its Python row, so both need the same database format",
    )
    add_argument(
        "--tools", type=Path, default=os.environ.get("USERPRIO_TEST_TOOLS", "/usr/bin"), help="HTCondor's bin directory"
    )
    add_argument("--work", type=Path, default=Path("build/bench"), help="directory for the inputs, 40 GB by default")
    add_argument("--jobs", type=int, default=200_000, help="jobs in each input (default: %(default)s)")
    add_argument(
        "--year-jobs", type=int, default=_DEFAULT_YEAR_JOB_COUNT, help="jobs in the year part (default: %(default)s)"
    )
    add_argument("--rounds", type=int, default=3, help="runs of a long command; a short one gets three times as many")
    add_argument("--postgresql", metavar="URL", help="an empty PostgreSQL database to time as well")
    add_argument("--earlier", type=Path, metavar="USERPRIO", help="an earlier release's executable, as a baseline")
    options = parser.parse_args()
    if not shutil.which(options.userprio):
        parser.error(f"--userprio: {options.userprio} is not an executable file; give the path of a userprio command")
    if not (options.tools / "condor_history").exists():
        parser.error(f"--tools: no condor_history in {options.tools}; install conda-forge's htcondor=25.7.2")
    if options.postgresql and _has_tables(options.postgresql):
        parser.error("--postgresql: the database has tables; give an empty one, because it is cleared between runs")
    return options


def main():
    """Run the parts that the command line selects."""
    options = _parse_options()
    run_process([sys.executable, "-m", "compileall", REPOSITORY_ROOT / "userprio"])  # pip does this on installation.
    options.work.mkdir(parents=True, exist_ok=True)
    os.environ["USERPRIO_DB"] = str(options.work / "absent.db")
    print(TABLE_HEADER)
    suite = BenchmarkSuite(options)
    for part_name in options.parts or _BENCHMARKS_BY_PART:
        _BENCHMARKS_BY_PART[part_name](suite)


if __name__ == "__main__":
    main()
