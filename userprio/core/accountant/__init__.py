"""The accountant: snapshots of its group and submitter ads, its usage counters, and negotiator failover."""
