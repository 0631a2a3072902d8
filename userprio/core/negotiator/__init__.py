"""A model of the HTCondor negotiator: configuration, quotas, surplus and submitter shares."""
