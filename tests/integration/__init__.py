"""Tests that span several commands: live and simulated pools, the demo, and the manual."""
