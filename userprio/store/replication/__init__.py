"""Reading another userprio database as a source, and merging its contents into this one."""
