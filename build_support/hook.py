"""A Hatch build hook that generates the man page and the completion scripts, so that they match the code."""

import subprocess
import sys
import tempfile

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class ShellFilesBuildHook(BuildHookInterface):
    """Adds the output of `build_support.shell_files` to the wheel's `share` directory."""

    def initialize(self, version: str, build_data: dict[str, dict[str, str]]) -> None:
        """Generate the files in a temporary directory, and register it in `build_data`."""
        self._output_directory = tempfile.TemporaryDirectory()
        command = [
            sys.executable,
            "-m",
            "build_support.shell_files",
            self._output_directory.name,
            self.metadata.version,
        ]
        subprocess.run(command, cwd=self.root, check=True)
        build_data["shared_data"][self._output_directory.name] = "share"

    def finalize(self, version: str, build_data: dict[str, dict[str, str]], artifact_path: str) -> None:
        """Delete the temporary directory."""
        self._output_directory.cleanup()
