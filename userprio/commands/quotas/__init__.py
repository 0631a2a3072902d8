"""The `quotas` command: each group's quota, demand and allocation, and the reasons for them."""
