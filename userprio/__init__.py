"""Usage and quota reports for HTCondor pools. The Python interface is `userprio.api`."""
