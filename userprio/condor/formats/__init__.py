"""Readers that convert the bytes of HTCondor's file formats to columns of unparsed attribute values."""
