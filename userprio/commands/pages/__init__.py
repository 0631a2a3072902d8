"""The web pages of `report` and `usage`, and the statement of each group."""
