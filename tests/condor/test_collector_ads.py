"""The submitter ads of slot bundles add no demand."""

import pytest

from tests.support.ad_builders import T0, make_submitter_ad, map_column_by_key
from tests.support.real_pool import start_pool, wait_until
from userprio import api


@pytest.mark.parametrize(("bundle_flag", "expected_demand"), [("true", 0), ("false", 201)])
def test_demand_from_file_excludes_bundle_submitter(ingest_ads, bundle_flag, expected_demand):
    bundle_ad = f"IsBundleSubmitter = {bundle_flag}\n" + make_submitter_ad("condor_bundle@x", T0, 200, 1)
    ingest_ads(make_submitter_ad("a.ann@x", T0, 5, 1), bundle_ad, config="GROUP_NAMES = a\nGROUP_QUOTA_a = 5\n")
    assert map_column_by_key(api.quotas(pool_size=10).rows, "group", "requested") == {"<none>": expected_demand, "a": 6}


def test_demand_from_live_collector_excludes_bundle_submitter(monkeypatch):
    with start_pool() as pool:
        monkeypatch.setenv("CONDOR_CONFIG", str(pool.state_directory / "client_config"))
        address_attributes = f'MyAddress = "<{pool.host}>"\nScheddIpAddr = "<{pool.host}>"\n'
        bundle_ad = (
            address_attributes + "IsBundleSubmitter = true\n" + make_submitter_ad("condor_bundle@x", None, 200, 0)
        )
        ads = bundle_ad + address_attributes + make_submitter_ad("a.ann@x", None, 5, 0)
        pool.run_pool_script("run", "condor_advertise", "-multiple", "UPDATE_SUBMITTOR_AD", input=ads)
        wait_until(lambda: len(pool.run_pool_script("run", "condor_status", "-submitters", "-af", "Name").split()) == 2)
        requested_by_group = map_column_by_key(api.quotas(pool=pool.host).rows, "group", "requested")
    assert requested_by_group["a"] == 5
    assert requested_by_group["<none>"] == 0
