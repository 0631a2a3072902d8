"""Builders, simulations and readers that the tests share."""
