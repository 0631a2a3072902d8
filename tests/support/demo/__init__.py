"""The pool in fixtures/demo: the simulation's jobs and ads, with a fixed scenario and a quota-aware negotiator."""
