"""The default command: condor_userprio's priority table, raw ad output and edits."""
