"""Fixtures for the tests of `usage`."""

import pytest

from userprio import api


@pytest.fixture
def store_site_file(write_file):
    """A function that ingests the concatenated `texts` as the site file."""
    return lambda *texts: api.ingest(site=write_file("site.toml", *texts))
