"""Job accounting rules: from job records to usage over time. docs/counting.md describes them for users."""
